# Worker processes on this machine, listening on loopback only.
type: local
workers: 2       # or: adapt: {minimum: 1, maximum: 4}
memory: 4GiB     # for all workers together
