"""Deals the selected leaves out to shards, like cards."""

import hashlib
import json
import re
from collections.abc import Sequence

from faultbox.bundle.plan import plan_json
from faultbox.model.errors import UsageError
from faultbox.model.leaves import MOST_LEAVES
from faultbox.model.shards import Shard
from faultbox.model.suite import Suite
from faultbox.run.campaign import Campaign
from faultbox.run.runner import Job


def take_share(
    written: str, suite: Suite, jobs: Sequence[Job], campaign: Campaign
) -> tuple[Shard, list[Job]]:
    """`written` is K/N. Nothing but the plan and the selection decides who gets what."""
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", written.strip())
    index, count = map(int, found.groups()) if found else (0, 0)
    if not 1 <= index <= count <= MOST_LEAVES:
        raise UsageError(
            f'--shard "{written}" is not a share',
            f"Give K/N, such as 1/4, with K from 1 to N and N at most {MOST_LEAVES}.",
        )
    by_name = {job.leaf.name: job for job in jobs}
    names = list(by_name)
    digest = hashlib.sha256(plan_json(suite) + json.dumps(names).encode()).hexdigest()
    mine = tuple(names[index - 1 :: count])
    shard = Shard(
        index, count, f"sha256:{digest}", len(names), mine, campaign.runs, campaign.explore
    )
    return shard, [by_name[name] for name in mine]
