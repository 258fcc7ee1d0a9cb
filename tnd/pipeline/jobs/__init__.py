"""Pipelines that run on after their submitter has gone. All that is known of a job is in its folder."""
