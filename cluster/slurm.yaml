# Workers as Slurm jobs, over TLS. `tnd submit` runs the driver as one more job.
type: slurm
workers: 4       # worker processes; or: adapt: {minimum: 1, maximum: 16}

# Arguments of dask_jobqueue.SLURMCluster. What is left out here comes from your own dask configuration
# (jobqueue.slurm), so delete the lines that it already has.
options:
  cores: 4       # for each job
  processes: 1
  memory: 16GiB
  walltime: 01:00:00
  # queue: compute
  # account: my-project
  # interface: ib0
  # local_directory: $TMPDIR
  # job_script_prologue: [module load python]

driver:
  cores: 2
  memory: 8GiB
