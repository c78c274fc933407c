"""The formatting of numbers for pages and figures."""

import math


def format_number(value: float) -> str:
    """Format `value` to at least three significant figures, with an exponent only for extreme magnitudes."""
    if not 1e-4 <= abs(value) < 1e7:
        return f"{value:.3g}".replace("-", "\u2212")
    decimal_count = max(2 - math.floor(math.log10(abs(value))), 0)
    return f"{value:,.{decimal_count}f}".replace("-", "\u2212")


def format_percentage(probability: float) -> str:
    """Format `probability` as a whole percentage, or to one decimal place near its ends, but never as 0% or 100%."""
    if probability < 0.001:
        return "under 0.1%"
    if probability > 0.999:
        return "over 99.9%"
    return f"{probability:.0%}" if 0.0995 <= probability <= 0.99 else f"{probability:.1%}"
