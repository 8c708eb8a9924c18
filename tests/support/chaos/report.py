"""The figures of a run, which can be added up."""

from collections import Counter, defaultdict

from chaos.history import failures_in, settled_in

UNCOUNTED_FAULTS = ("kill_after_grace", "store_closed")


class Figures:
    """Counts, in groups that are each a row of the table."""

    def __init__(self, *, broken_off=0):
        self.groups = defaultdict(Counter)
        self.broken_off = broken_off

    @classmethod
    def of(cls, history, violations):
        figures = cls()
        groups = figures.groups
        jobs = history.jobs.values()
        records = [record for job in jobs for record in job.records]
        failures = [failure for record in records for failure in failures_in(record)]
        faults = [each.kind for each in history.faults if each.kind not in UNCOUNTED_FAULTS]
        groups["faults"].update(faults)
        groups["faults by store"][history.traced("began")[0]["store"]] = len(faults)
        groups["jobs"].update("shard" if job.is_shard else job.task for job in jobs)
        groups["outcomes"].update(job.outcome or "unfinished" for job in jobs)
        groups["work"].update(
            {
                "seconds of faults": sum(
                    round(e["seconds"]) for e in history.traced("faults_over")
                ),
                "records": len(records),
                "runs": sum(len(job.runs) for job in jobs),
                "units started": len(history.traced("unit")),
                "units settled": sum(
                    len({(u["stage"], u["key"]) for r in job.records for u in settled_in(r)})
                    for job in jobs
                ),
                "units reused": sum(
                    sum(record.get("reused", {}).get("jobs", {}).values()) for record in records
                ),
                "jobs sent by name": sum(each["by_name"] for each in history.traced("sending")),
                "jobs received and never stored": len(
                    {each["job"] for each in history.traced("received")} - history.jobs.keys()
                ),
                "jobs deleted by retention": len({e["log"] for e in history.traced("deleting")}),
                "plain tasks": len(history.traced("task_sent")),
                "plain tasks finished": len({e["job"] for e in history.traced("task_done")}),
                "entries of plain tasks": len({e["token"] for e in history.traced("task_listed")}),
                "workers that ended": len(history.traced("exited")),
            }
        )
        groups["attempts charged"].update(each["cause"] for each in failures)
        groups["places poisoned"].update(e["cause"] for e in failures if e["verdict"] != "retry")
        for asked in history.traced("acting"):
            group = {True: "actions taken", False: "actions refused", None: "actions unanswered"}
            groups[group[history.verdicts.get(asked["ticket"])]][asked["verb"]] += 1
        groups["violations"].update(each.promise for each in violations)
        return figures

    def __add__(self, other):
        both = Figures(broken_off=self.broken_off + other.broken_off)
        for name, counts in (*self.groups.items(), *other.groups.items()):
            both.groups[name].update(counts)
        return both

    @property
    def violations(self):
        return self.groups["violations"].total()

    def headline(self):
        faults, jobs = (self.groups[name].total() for name in ("faults", "jobs"))
        units = self.groups["work"]["units settled"]
        broken = f", {self.broken_off} runs broken off" if self.broken_off else ""
        return f"{faults} faults, {jobs} jobs, {units} units, {self.violations} violations{broken}"

    def table(self):
        return "\n".join(
            f"{name}: {', '.join(f'{n} {what}' for what, n in counts.most_common()) or 'none'}"
            for name, counts in self.groups.items()
        )
