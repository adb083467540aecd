"""Runs host code once on symbolic arguments, and keeps what it did."""
