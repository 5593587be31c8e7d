def report(case, figure, target, met):
    """Print one figure beside its target, and pass on whether it is met."""
    print(f"{case:<58} {figure:<44} target {target:<12} {'met' if met else 'MISSED'}", flush=True)
    return met
