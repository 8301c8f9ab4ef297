"""Prints a measured figure beside its target."""


def report(what, value, *, at_most=None, at_least=None):
    met = value <= at_most if at_most else value >= at_least
    target = f"at most {at_most}" if at_most else f"at least {at_least}"
    print(f"{what}: {value:.3f} (target {target}: {'met' if met else 'MISSED'})", flush=True)
