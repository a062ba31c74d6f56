"""Shell lines whose processes try to outlive their job."""

DEAF = "trap '' TERM ALRM; "
HIDING_PLACES = {
    "background": "sleep 100 & echo $!",
    "session": "(setsid sleep 100 & echo $!)",
    "no environment": "(env -i setsid sleep 100 & echo $!)",
    "no mark at all": "(env -i setsid prlimit --locks=5: sleep 100 & echo $!)",
    "deaf": f"({DEAF}setsid sleep 100 & echo $!)",
    "grandchild": "(setsid sh -c 'setsid sleep 100 & echo $!; wait' &) | head -1",
}
