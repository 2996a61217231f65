"""What healing did, in sentences."""

from whynan.base.schema import Json, Report
from whynan.base.shell import command_line
from whynan.render.console import count


def announcement(action: Json) -> str:
    return f"healed step {action['step']} ({action['cause']}): {action['diagnosis']} Remedy: {action['summary']}"


def tally(action: Json) -> str:
    steps = ", ".join(map(str, action["steps"][:8])) + ", ..." * (action["count"] > 8)
    return f"{action['summary']} (at step{'s' * (action['count'] > 1)} {steps})"


def closing(report: Report) -> list[str]:
    heal = report["heal"]
    check = heal["check"]
    steps = count(report["steps_watched"], "step")
    done = f"{steps} done, {heal['steps_redone']:,} redone, {heal['steps_skipped']:,} skipped."
    if heal.get("rollbacks"):
        done += f" {count(heal['updates_lost'], 'update')} were taken back, in {count(heal['rollbacks'], 'rollback')}."
    if report["status"] != "healed":
        broken = [name for name in ("loss", "weights") if not check[f"{name}_finite"]]
        return [f"not healed: {done} At the end, the {' and the '.join(broken)} held NaN or Inf."]
    sentences = [f"healed: {done} The loss and the weights are finite."]
    if check["first_loss"] is None:
        sentences.append("No loss was seen, so whether it learned is not known.")
    else:
        move = f"{check['first_loss']:.4g} to {check['last_loss']:.4g}"
        sentences.append(f"The loss fell from {move}." if check["loss_fell"] else f"But the loss did not fall: {move}.")
    if report["exit_status"]:
        sentences.append("The command did not succeed, for a reason that whynan did not see.")
    if heal["remedies_file"]:
        sentences.append(f"To apply the remedies from step 0: --remedies {command_line(heal['remedies_file'])}")
    return sentences
