"""Spend caps: which apply, what a call counts for, and the meter that refuses one."""
