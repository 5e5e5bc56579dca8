"""Methods that answer to two names."""


def share_method(cls: type, name: str, former_name: str) -> None:
    """Bind both names to whichever of the two the class, or its nearest base, defines.

    Call it from `__init_subclass__`. A subclass may then define either name, and call either.
    """
    for base in cls.__mro__:
        defined = [vars(base)[known] for known in (name, former_name) if known in vars(base)]
        if len(defined) == 1:
            setattr(cls, name, defined[0])
            setattr(cls, former_name, defined[0])
        if defined:
            return
