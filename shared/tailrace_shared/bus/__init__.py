"""Carries requests to engines and their events back."""
