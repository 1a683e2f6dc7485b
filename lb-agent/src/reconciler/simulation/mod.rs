//! A deterministic simulation: the real follower, reconciler and map writer in random histories.
//!
//! `SIMULATION_SEED` and `SIMULATION_HISTORIES` choose other histories, and more of them.

mod apiserver;
mod history;
mod node;

use std::{cell::RefCell, collections::BTreeSet, rc::Rc, time::Duration};

use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

use self::{
    apiserver::{Condition, ControlPlane},
    history::{History, SERVICES, Step, cluster_ip, histories},
    node::SimulatedNode,
};
use crate::{health::Moment, model::fixtures::seeded};

const TICK: Duration = Duration::from_millis(250);
/// A frozen watch shows only when its time-out has passed, and an eviction may rest for minutes.
const SETTLE_SECONDS: u32 = 700;
/// Restoring etcd takes the apiservers down for at least this long.
const RESTORE_SECONDS: u32 = 30;

struct World {
    now: Moment,
    control_plane: ControlPlane,
    node: SimulatedNode,
    /// The Services that must serve, since they have and nothing has happened to excuse them.
    serving: Rc<RefCell<BTreeSet<u8>>>,
}

impl World {
    fn new(history: &History) -> Self {
        let mut world = Self {
            now: Moment::START,
            control_plane: ControlPlane::default(),
            node: SimulatedNode::new(history.capacity, history.seed),
            serving: Rc::default(),
        };
        for change in history::first_objects() {
            world.control_plane.etcd.write(change);
        }
        world.boot();
        world
    }

    /// Checks after every write to the maps that no frontend which should serve is empty. Pruning on
    /// a partial view would empty one.
    fn boot(&mut self) {
        self.node.reboot(self.now);
        self.serving.borrow_mut().clear();
        let (kernel, serving) = (self.node.kernel.clone(), self.serving.clone());
        let interrupted = self.control_plane.etcd.interrupted.clone();
        self.node.kernel.watch(Some(Box::new(move || {
            kernel.reachable();
            for service in (0..SERVICES).filter(|service| !interrupted.borrow().contains(service)) {
                if kernel.backend_count(&cluster_ip(service)) > 0 {
                    serving.borrow_mut().insert(service);
                } else {
                    assert!(
                        !serving.borrow().contains(&service),
                        "Service s{service} has been emptied"
                    );
                }
            }
        })));
    }

    fn wait(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.now = self.now + TICK;
            self.node.tick(&self.control_plane, self.now);
        }
    }

    fn take(&mut self, step: &Step) {
        let control_plane = &mut self.control_plane;
        match *step {
            Step::Write(ref write) => control_plane.etcd.write(write.change()),
            Step::Wait { ticks } => self.wait(ticks),
            Step::SetServer(server, condition) => control_plane.set(server, condition),
            Step::SetAllServers(condition) => control_plane.set_all(condition),
            Step::BreakWatch(topic, fault) => self.node.break_watch(topic, fault),
            Step::Compact => control_plane.etcd.compact(),
            Step::Restore { lost_writes } => {
                control_plane.set_all(Condition::Down);
                control_plane.etcd.restore(lost_writes);
                self.wait(4 * RESTORE_SECONDS);
                self.control_plane.set_all(Condition::Up);
            }
            Step::CrashAfter { writes } => self.node.crash_after(Some(writes)),
            Step::Reboot => self.boot(),
            Step::SetPod { pod, is_dead } => self.node.set_pod(pod, is_dead),
            Step::SwitchHealth(mode) => self.node.switch_mode(mode, self.now),
        }
    }

    fn settle(&mut self) {
        self.control_plane.set_all(Condition::Up);
        self.node.heal();
        self.wait(4 * SETTLE_SECONDS);
    }
}

impl Drop for World {
    /// The watcher holds the kernel that holds it.
    fn drop(&mut self) {
        self.node.kernel.watch(None);
    }
}

fn check(history: &History) {
    let mut world = World::new(history);
    history.steps.iter().for_each(|step| world.take(step));
    world.settle();
    world.node.assert_current(world.now);

    let mut fresh = SimulatedNode::new(history.capacity, history.seed);
    fresh.reboot(world.now);
    for tick in 1..20 {
        fresh.tick(&world.control_plane, world.now + TICK * tick);
    }
    fresh.assert_current(world.now);
    // Where not all fits, what is left out depends on what came first.
    if !fresh.overflows() {
        assert_eq!(world.node.kernel.contents(), fresh.kernel.contents());
    }
    assert_eq!(world.node.health_checks, fresh.health_checks);
    assert_eq!(world.node.saved_objects(), fresh.saved_objects());
}

#[test]
fn after_any_history_the_maps_are_those_of_a_fresh_start() {
    let variable =
        |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let seed = variable("SIMULATION_SEED", 1);
    let config = Config {
        rng_seed: RngSeed::Fixed(seed.into()),
        max_shrink_iters: 5000,
        ..seeded(variable("SIMULATION_HISTORIES", 500))
    };
    let run = |history| {
        check(&history);
        Ok(())
    };
    match TestRunner::new(config).run(&histories(), run) {
        Err(TestError::Fail(reason, history)) => {
            panic!("with SIMULATION_SEED={seed}: {reason}\n{history}")
        }
        result => result.unwrap(),
    }
}
