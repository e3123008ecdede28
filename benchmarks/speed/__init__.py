"""`make bench`: hpcpar beside its peers and its limits.

A machine's speed drifts, and starting ranks is slow. So all contenders of a row stay alive as real processes, and take
short turns while the others sleep. A ratio is only ever taken within one round.

              round 1        round 2        round 3
    hpcpar    ####........   ........####   ....####....
    a peer    ....####....   ####........   ........####
    a limit   ........####   ....####....   ####........

The harness (`rows`, `contenders`, `rounds`, `table`) never imports torch. The ranks run `job` or `peer`.
"""
