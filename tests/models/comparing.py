def relative_error(ours, exact):
    return float(((ours.double() - exact).norm() / exact.double().norm().clamp(min=1e-4)).detach())
