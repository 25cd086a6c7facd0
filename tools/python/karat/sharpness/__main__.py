"""Prints the smallest error in one 16 x 16 tile that is rejected, in percent of the output's RMS.

Exits 1 if karat rejects an honest kernel, or passes an error of the target's size.
"""

import argparse
import math
import re
import sys

from karat._errors import Error
from karat.sharpness import Measurement, measure, select_rows

LINE = "| {:<32} | {:<9} | {:<20} | {:<7} | {:>8} | {:>6} | {:>12} | {:>8} | {:>12} |"
TITLES = ["Op", "Dtypes", "Allowance", "Output", "Honest", "Target", "karat", "2x plain", "assert_close"]


def percent(share: float | None) -> str:
    if share is None:
        return "alarm"
    return "never" if math.isinf(share) else f"{float(f'{100 * share:.2g}'):g}"


def line_of(found: Measurement, is_quick: bool) -> str:
    row, karat = found.row, percent(found.karat)
    if is_quick and found.karat is not None:
        karat = "meets" if found.meets_target else ""
    return LINE.format(
        *(f"{row.op} {row.form}", row.dtypes, row.math.allowance, found.output),
        *(percent(found.honest), percent(found.target), karat + ("" if found.meets_target else " MISS")),
        *(percent(found.twice_plain), percent(found.assert_close)),
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m karat.sharpness", description=__doc__)
    parser.add_argument(
        "pattern",
        nargs="?",
        default="",
        help="a regular expression to find in labels such as 'attention_bwd e4m3>e5m2 fp8_fast_accum dq'",
    )
    parser.add_argument("--quick", action="store_true", help="try karat at the target only")
    options = parser.parse_args()
    try:
        rows = select_rows(options.pattern)
    except re.error as error:
        parser.error(f"{options.pattern!r} is not a regular expression: {error}")
    if not rows:
        parser.error(f"no row's label matches {options.pattern!r}")

    print(LINE.format(*TITLES), "|---|---|---|---|--:|--:|--:|--:|--:|", sep="\n")
    measurements = []
    for row in rows:
        for found in measure(row, is_quick=options.quick):
            print(line_of(found, options.quick), flush=True)
            measurements.append(found)
    for alarm in dict.fromkeys(found.false_alarm for found in measurements if found.false_alarm):
        print(f"\nAn honest kernel was rejected:\n{alarm}", end="")
    met = sum(found.meets_target for found in measurements)
    print(f"\n{met} of {len(measurements)} rows meet the target")
    return 0 if met == len(measurements) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        print(f"karat: {error}", file=sys.stderr)
        sys.exit(2)
