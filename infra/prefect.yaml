# The deployments of `stainops serve`, for `prefect deploy` and workers of your own: see docs/deployment.md.
name: stainops

# The worker has the code: stainops is installed there. With no step here, Prefect would copy
# the folder that was deployed from, slides and .env included, to any worker that runs in another.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  common: &common
    entrypoint: stainops.flows.normalize.normalize_archive
    version_type: prefect:simple
    parameters:
      source: "{{ $STAINOPS_SOURCE }}"
      dest: "{{ $STAINOPS_DEST }}"
    work_pool:
      name: stainops
      job_variables:
        working_dir: .

deployments:
  - <<: *common
    name: scheduled
    description: Process the slides that have arrived or changed since the last run.
    schedules:
      - slug: regular
        cron: 0 2 * * *
        timezone: UTC
    # A run that falls due during another is dropped. The next one finds its slides.
    concurrency_limit: { limit: 1, collision_strategy: CANCEL_NEW }

  - <<: *common
    name: ad-hoc
    description: Process an archive now. SOURCE, DEST and every setting can be changed for the run.
    # One run can use the whole cluster, so requests take turns.
    concurrency_limit: { limit: 1, collision_strategy: ENQUEUE }
