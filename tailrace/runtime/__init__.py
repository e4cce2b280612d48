"""Joins gateways, engines and buses into running services."""
