capsule_version: 1
capsule_id: sha256:44178bd4c8535179b2f124a7d63838fa607fe72a7e8a32ac8bd08ee754f76e0b
class: repo-build-replay
class_version: 0.1.0
scenario: Replay CI / test / Run tests from run 123 of example-org/my-app
source:
  kind: github_actions
  repo: example-org/my-app
  run_id: '123'
  run_url: https://github.com/example-org/my-app/actions/runs/123
  attempt: 1
  workflow_name: CI
  workflow_path: .github/workflows/ci.yml
  job_name: test
  job_url: https://github.com/example-org/my-app/actions/runs/123/job/900
  failed_step: Run tests
  head_sha: abababababababababababababababababababab
  head_branch: main
  event: push
  status: completed
  conclusion: failure
  captured_at: '2026-12-25T14:43:01Z'
inputs:
  source_snapshot_digest: git:abababababababababababababababababababab
  actions_run_digest: sha256:a9404078605afba3274c71bafc9b1e7c6a2760c466c4f7e2b449aefd553828d3
oracle:
  type: deterministic_rerun
  success_condition: The command exits nonzero, and prints the failure signature if there is one.
  failure_signature: '--- FAIL: TestJob900 (…)'
replay:
  command: 'test -e fixed || { echo ''--- FAIL: TestJob900 (0.01s)''; exit 1; }'
  command_mode: shell
  required_quality: semantically_identical
cost:
  max_wall_time_sec: 3600
artifacts:
  logs:
  - name: failed.log
    path: logs/failed.log
    size: 395
    digest: sha256:8b20b03340ce224b6f933c7f68e5d0827f6bdcb9f126d675a0e0a8a368f2c7da
  github: []
replays:
- at: '2026-12-25T14:43:05Z'
  outcome: fail_reproduced
  replay_quality: semantically_identical
  command: 'test -e fixed || { echo ''--- FAIL: TestJob900 (0.01s)''; exit 1; }'
  exit_code: 1
  duration_ms: 109
  kept_lease: false
  note: the command failed with the captured signature
promotion:
  regression: true
  promoted_at: '2026-12-25T14:43:05Z'
