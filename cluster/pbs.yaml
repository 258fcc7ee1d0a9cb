# Workers as PBS jobs, over TLS. The driver runs on the machine from which you run or submit.
type: pbs
workers: 4       # worker processes; or: adapt: {minimum: 1, maximum: 16}

# Arguments of dask_jobqueue.PBSCluster. What is left out here comes from your own dask configuration
# (jobqueue.pbs), so delete the lines that it already has.
options:
  cores: 4       # for each job
  processes: 1
  memory: 16GiB
  walltime: 01:00:00
  # queue: regular
  # account: my-project
  # resource_spec: select=1:ncpus=4:mem=16GB
