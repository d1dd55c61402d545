"""Model building and comparison. A workflow runs a job of independent fits and returns a `WorkflowResult`."""
