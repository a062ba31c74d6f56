from tests.system import surface


def test_nothing_leaves_the_public_surface_and_what_joins_it_is_recorded(serve):
    current, recorded = surface.current(serve(*surface.SERVE_OPTIONS)), surface.recorded()

    gone, new = surface.as_text(recorded - current), surface.as_text(current - recorded)

    assert not gone, f"users' programs may need these:\n{gone}"
    assert not new, f"record these with `python -m tests.system.surface`:\n{new}"
