"""Made-up tables in the form that the experiment on ages reads."""

import numpy as np
import polars as pl


def write_pyramids(folder, shift, countries=10, bands=12):
    """Everyone is `shift` five-year bands older in the second table."""
    rng, now, later = np.random.default_rng(0), [], []
    for country in range(countries):
        for year in (1950, 1960):
            people = np.r_[rng.uniform(1, 9, bands - shift), np.zeros(shift)]
            group = {"country": f"c{country}", "year": year}
            split = "train" if country % 5 else "test"
            for band, (first, second) in enumerate(np.c_[people, np.roll(people, shift)]):
                now.append(group | {"age": 5 * band + 2.5, "thousands": first, "split": split})
                later.append(group | {"age": 5 * band + 2.5, "thousands": second})
    pl.DataFrame(now).write_csv(folder / "ages.csv")
    pl.DataFrame(later).write_csv(folder / "ages_20_years_later.csv")
