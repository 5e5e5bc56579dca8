"""Methods that answer to two names."""


def share_method(cls: type, name: str, former_name: str) -> None:
    """If a class itself defines just one of two names, bind the other to the same function.

    Call it from `__init_subclass__`. A subclass may then define either name, and call either.
    """
    own = vars(cls)
    if name in own and former_name not in own:
        setattr(cls, former_name, own[name])
    elif former_name in own and name not in own:
        setattr(cls, name, own[former_name])
