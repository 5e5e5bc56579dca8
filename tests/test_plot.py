import numpy as np
import pytest
from PIL import Image

import mtt


def test_a_gallery_draws_live_atoms_with_their_weight_as_area():
    mu = mtt.Measure([[0, 1], [np.nan, 0], [2, 3]], [1, 0, 3])
    figure = mtt.plot.gallery({"one": mu, "two": mtt.stack([mu, mu])})
    assert [len(ax.collections) for ax in figure.axes] == [1, 0, 1, 1]
    dots = figure.axes[0].collections[0]
    assert dots.get_offsets().tolist() == [[0, 1], [2, 3]]
    assert dots.get_sizes()[1] == 3 * dots.get_sizes()[0]
    with pytest.raises(ValueError, match="rows that each hold a measure"):
        mtt.plot.gallery({"none": []})


def test_history():
    figure = mtt.plot.history({"loss": np.array([4.0, 1.0]), "gradient_norm": np.array([1.0, 0.0])})
    assert figure.axes[0].lines[0].get_ydata().tolist() == [4, 1]
    assert [ax.get_yscale() for ax in figure.axes] == ["log", "linear"]


def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    mtt.plot.influence([1.0], path="~/pictures/bars.png")
    assert (tmp_path / "pictures" / "bars.png").read_bytes().startswith(b"\x89PNG")


START = mtt.Measure([[0, 1, 9], [np.nan, 0, 0], [2, 3, 9]], [1, 0, 3])
STEPS = [START.with_points(START.points + step) for step in (0, 1, 5)]


def test_a_trajectory_draws_the_path_of_each_live_atom():
    line = [mu.with_points(mu.points[:, :1]) for mu in STEPS]
    figure = mtt.plot.trajectory({"$\\a$": STEPS, "line": mtt.stack(line)}, times=[0, 0.5, 2])
    figure.draw_without_rendering()  # which would fail on the title, as mathematics
    (paths, ends), (graphs, _) = (ax.collections for ax in figure.axes)
    assert np.array(paths.get_segments())[::2].tolist() == [[[2, 3], [3, 4]], [[3, 4], [7, 8]]]
    assert ends.get_offsets().tolist() == [[5, 6], [7, 8]]
    assert ends.get_sizes()[1] == 3 * ends.get_sizes()[0]
    assert graphs.get_segments()[-1].tolist() == [[0.5, 1], [2, 5]]
    assert figure.axes[0].viewLim.contains(0, 1)


def test_a_film_has_a_frame_for_each_measure(tmp_path):
    film = mtt.plot.animate(STEPS, tmp_path / "films" / "a.gif", fps=4)
    with Image.open(tmp_path / "films" / "a.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (3, 250)
    assert film._fig.axes[0].collections[0].get_offsets().tolist() == [[5, 6], [7, 8]]
    assert film._repr_html_().count("data:image/png") == 3


def test_discs_follow_weights_that_change(tmp_path):
    steps = [mtt.Measure([[0, 0], [1, 1]], weights) for weights in ([1, 1], [1, 4])]
    still, film = mtt.plot.trajectory(steps), mtt.plot.animate(steps, tmp_path / "a.gif")
    for figure in (still, film._fig):
        small, large = figure.axes[0].collections[-1].get_sizes()
        assert large == pytest.approx(4 * small)


@pytest.mark.parametrize(
    ("measures", "options", "message"),
    [
        (mtt.Flow(mtt.Chain()), {}, r"as from model.trajectory\(mu\)"),
        ([], {}, "must hold a measure"),
        ([START.points], {}, r"measures\[0\] must be a Measure"),
        ([START, mtt.Measure(np.eye(2))], {}, "follows the same atoms"),
        (STEPS, {"times": [0, 1]}, "each of the 3 measures"),
        ({"a": STEPS, "b": STEPS[:2]}, {}, "of one length"),
    ],
)
def test_what_is_no_trajectory(measures, options, message):
    with pytest.raises(ValueError, match=message):
        mtt.plot.animate(measures, **options)
