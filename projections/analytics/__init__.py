"""The tables for analysts, and what calls cost. docs/analytics.md describes both."""
