"""Skerry's daemon beside a Flux broker with Fluxion, on the untidy work that both can express."""
