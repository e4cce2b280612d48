"""Turns a request of any API into token ids for the bus, and tokens back into text."""
