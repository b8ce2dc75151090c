"""Where nodes that do not share this host's file system have a case's files.

What is small is sent, a hub model is fetched there, and the nodes must have the rest themselves.
"""

from dataclasses import replace
from pathlib import PurePath

from harness.backends.sending import place_for
from harness.core.cache import digest
from harness.core.plan import NodeNeeds, NodePlan, Plan, Snapshot
from harness.core.target import Target
from harness.core.text import with_paths
from harness.scenario.values import with_texts
from harness.targets.models import ReadyModel


def needs_on_nodes(
    needs: NodeNeeds, target: Target, model: ReadyModel | None = None
) -> tuple[NodeNeeds, dict[str, str]]:
    """Returns the needs in the nodes' own paths, and those paths by this host's."""
    if not (root := target.files):
        return needs, {}
    remote = model.remote if model else {}
    # These are the nodes' paths already, even below a folder that is sent.
    moved = {path: path for path in (root, target.python, target.executable, *target.mounts)}
    sent, fetched, theirs, placed = {}, {}, [], {}
    for place, source in needs.placed.items():
        placed[place] = place_for(root, source) or source
        if placed[place] != source:
            sent[placed[place]] = source
        moved |= {place: place} if target.image_id else {source: placed[place]}
    for path in needs.read_only:
        if isinstance(origin := remote.get(path), Snapshot):
            moved[path] = (
                f"{root}/{digest([origin.commit, origin.files])}/{PurePath(origin.name).name}"
            )
            fetched[moved[path]] = origin
        elif origin:
            moved[path] = origin  # within one of the scenario's mounts
        elif path not in target.mounts and (own := place_for(root, path)):
            moved[path], sent[own] = own, path
        else:
            moved[path] = path
            theirs.append(path)
    return replace(needs, read_only=tuple(theirs), placed=placed, sent=sent, fetched=fetched), moved


def plan_on_nodes(plan: Plan, target: Target, model: ReadyModel) -> Plan:
    """Gives the plan with the nodes' paths in its commands, variables and files."""
    if not target.files:
        return plan
    everywhere: dict[str, str] = {}

    def on_node(node: NodePlan) -> NodePlan:
        needs, moved = needs_on_nodes(node.needs, target, model)
        everywhere.update(moved)
        command, env, files, folder = with_texts(
            [node.command, node.env, node.private_files, node.folder],
            lambda text: with_paths(text, moved),
        )
        return replace(
            node, needs=needs, command=command, env=env, private_files=files, folder=folder
        )

    services = [replace(one, nodes=list(map(on_node, one.nodes))) for one in plan.services]
    return replace(plan, services=services, moved=everywhere)
