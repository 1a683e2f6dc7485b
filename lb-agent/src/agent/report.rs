//! What `status` and `explain` show: the reconciler's knowledge, with that of the shell added.

use std::collections::BTreeMap;

use super::Agent;
use crate::{announce::Announcer, health::State, model::Name, problem::Problem, view};

impl Agent {
    /// `None` if this node proxies no such Service.
    pub(super) fn explain(&self, service: &Name) -> Option<view::Explanation> {
        let (now, traffic) = (self.clock.now(), self.datapath.traffic());
        let in_maps = |frontend: &_| self.datapath.read_backends(frontend);
        let mut explanation = self.reconciler.explain(service, in_maps, now, traffic)?;
        self.explain_direct_return(&mut explanation);
        self.explain_announcement(&mut explanation);
        Some(explanation)
    }

    fn explain_announcement(&self, explanation: &mut view::Explanation) {
        let all = (self.announcer.iter()).flat_map(|announcer| announcer.report().addresses);
        let own = all.filter(|address| address.services.contains(&explanation.service));
        explanation.announced = own.collect();
        let problems = explanation.announced.iter().filter_map(|it| it.problem());
        (explanation.problems).extend(problems.map(|problem| problem.to_string()));
    }

    fn problems(&self) -> impl Iterator<Item = Problem> {
        let of_interfaces = self.network.interfaces.iter().filter_map(|interface| {
            let finding = format!("{}: {}", interface.name, interface.problem.as_ref()?);
            Some(Problem::without_cure(finding))
        });
        (self.network.problems.iter().cloned())
            .chain(of_interfaces)
            .chain(self.conflicts.iter().cloned())
            .chain(self.reconciler.problems())
            .chain(self.datapath.problems())
            .chain(self.peers.problems())
            .chain(self.announcer.iter().flat_map(Announcer::problems))
            .chain(self.audit_problem.clone())
    }

    pub(super) fn status(&self) -> view::Status {
        let (reconciler, source) = (&self.reconciler, self.source_status.get());
        let not_ready = self.outputs.readiness.borrow().not_ready.clone();
        let mut backends = BTreeMap::from(State::NAMES.map(|name| (name, 0)));
        for state in reconciler.monitor().states() {
            *backends.entry(state.name()).or_default() += 1;
        }
        view::Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: reconciler.node().name.clone(),
            ready: not_ready.is_none(),
            agent_stopped: false,
            problems: (not_ready.iter().map(ToString::to_string))
                .chain(self.problems().map(|problem| problem.to_string()))
                .collect(),
            health_mode: reconciler.mode(),
            source: view::Source {
                location: source.location,
                listed: reconciler.is_listed(),
                seconds_since_contact: source
                    .contact
                    .map(|contact| contact.elapsed().as_secs_f64()),
                error: source.error,
            },
            services: reconciler.services(),
            backends: backends
                .into_iter()
                .map(|(state, count)| (state.to_owned(), count))
                .collect(),
            unprobeable_nodes: reconciler.monitor().unprobeable_nodes().cloned().collect(),
            node_port_addresses: self.network.node_port_addresses.clone(),
            node_sockets: self.network.node_sockets.clone(),
            segment: self.segment(),
            announcement: self.announcer.as_ref().map(Announcer::report),
            interfaces: self.network.interfaces.clone(),
            maps: (self
                .datapath
                .fill()
                .iter()
                .chain(&self.datapath.flow_fill()))
            .map(view::MapFill::from)
            .collect(),
            unsupported: [],
            conflicts: self.reconciler.router().conflicts().collect(),
        }
    }
}
