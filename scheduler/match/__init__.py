"""Matching: a request and a free state in, an allocation or the reason out."""
