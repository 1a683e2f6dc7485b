//! From one node's output to facts that can be compared with those of the others.

use super::output::{Backend, Explanation, Finding, HealthSwitch, Status};
use crate::tally::{
    Fact,
    Tone::{Bad, Good, Neutral},
};

pub fn of_status(status: Status) -> Vec<Fact> {
    let ready = match status.ready {
        true => Fact::new("ready", "yes", Good),
        false => Fact::new("ready", "no", Bad),
    };
    let source = match (status.source.error, status.source.listed) {
        (Some(error), _) => Fact::new("source", "failing", Bad).detail(error),
        (None, false) => Fact::new("source", "not yet listed", Bad),
        (None, true) => Fact::new("source", "listed", Good),
    };
    let evicted = status.backends.get("evicted").copied().unwrap_or(0);
    let mut facts = vec![
        ready,
        source,
        Fact::new("version", status.version, Good),
        Fact::new("health mode", status.health_mode, Good),
        Fact::new("services", status.services, Good),
        Fact::new(
            "evicted backends",
            evicted,
            if evicted > 0 { Bad } else { Good },
        ),
    ];
    let conflicts = status.conflicts.iter().map(|conflict| {
        let (winner, loser) = (&conflict.winner, &conflict.loser);
        format!("{winner} keeps {} from {loser}", conflict.frontend)
    });
    facts.extend(of_problems(
        status.problems.into_iter().chain(conflicts).collect(),
    ));
    facts
}

fn of_problems(problems: Vec<String>) -> impl Iterator<Item = Fact> {
    let none = problems
        .is_empty()
        .then(|| Fact::new("problems", "none", Good));
    let found = |problem| Fact::new("problems", "found", Bad).detail(problem);
    problems.into_iter().map(found).chain(none)
}

pub fn of_backends(backends: Vec<Backend>, namespace: Option<&str>) -> Vec<Fact> {
    let is_wanted = |backend: &Backend| {
        let mut namespaces = backend.services.iter().map(|name| name.split('/').next());
        namespace.is_none() || namespaces.any(|own| own == namespace)
    };
    backends
        .into_iter()
        .filter(is_wanted)
        .map(of_health)
        .collect()
}

fn of_health(backend: Backend) -> Fact {
    let tone = match &*backend.state {
        "evicted" => Bad,
        "healthy" => Good,
        _ => Neutral,
    };
    Fact {
        detail: (backend.reason).map(|reason| reason + if backend.dead { ", dead" } else { "" }),
        note: (tone == Bad).then_some(backend.evidence),
        node: backend.node,
        services: backend.services,
        ..Fact::new(backend.address, backend.state, tone)
    }
}

pub fn of_explanation(explanation: Explanation) -> Vec<Fact> {
    let mut facts = vec![Fact::new("health mode", explanation.health_mode, Good)];
    for frontend in explanation.frontends {
        let fact = match (&*frontend.action, frontend.fail_open) {
            (action, true) => Fact::new(frontend.address, action, Bad)
                .detail("every backend is evicted, so all are in use"),
            ("forward", false) => Fact::new(frontend.address, "forward", Good),
            (action, false) => Fact::new(frontend.address, action, Bad),
        };
        facts.push(fact.aspect("frontend"));
    }
    for explained in explanation.backends {
        let presence = if explained.in_maps.is_empty() {
            "absent"
        } else {
            "present"
        };
        let others = [("apiserver", &*explained.apiserver), ("maps", presence)];
        facts.extend(others.map(|(aspect, value)| Fact {
            node: explained.backend.node.clone(),
            ..Fact::new(&explained.backend.address, value, Good).aspect(aspect)
        }));
        facts.push(of_health(explained.backend).aspect("health"));
    }
    for announced in explanation.announced {
        let fact = match announced.holder {
            Some(holder) => Fact::new(announced.address, holder, Good),
            None => Fact::new(announced.address, "none", Bad).detail(announced.why),
        };
        facts.push(fact.aspect("holder"));
    }
    facts.extend(of_problems(explanation.problems));
    facts
}

pub fn of_findings(findings: Vec<Finding>) -> Vec<Fact> {
    let fact = |it: Finding| match &*it.severity {
        // What a sound node reports, such as its devices, differs from node to node.
        "ok" => Fact::new(it.check, "ok", Good),
        severity => Fact {
            note: it.cure,
            ..Fact::new(it.check, severity, Bad).detail(it.finding)
        },
    };
    findings.into_iter().map(fact).collect()
}

pub fn of_switch(switch: HealthSwitch) -> Vec<Fact> {
    let note = format!("switched, while --health says {}", switch.configured);
    vec![Fact {
        detail: switch.switched.then_some(note),
        ..Fact::new("health mode", switch.mode, Good)
    }]
}
