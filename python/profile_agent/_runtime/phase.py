"""Where the agent stands. `Phase` in `src/agent/mod.rs` has the same numbers, and their meanings."""

OFF = 0
IDLE = 1
DUE = 2
MODULE = 3
TIMED = 4
