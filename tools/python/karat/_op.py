class Op:
    name: str
