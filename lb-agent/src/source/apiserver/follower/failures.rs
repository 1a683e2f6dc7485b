//! What a failed request leads to: the least that can mend it.
//!
//! Agents by the thousand fail at the same moment, and must not all drop their watches or move.

use hyper::StatusCode;

use super::{Failure, Follower, HEARTBEAT_INTERVAL, TOPICS, Task, Topic, Watch, backoff};
use crate::health::Moment;

/// After this many refusals in a row, another server or other credentials may do better.
const REFUSALS: u32 = 3;

impl Follower {
    pub(super) fn on_failure(
        &mut self,
        task: Task,
        failure: Failure,
        has_lasted: bool,
        now: Moment,
    ) {
        if task == Task::TryOther {
            return self.plan_return(now);
        }
        let mut was_open = false;
        if let Task::Follow(topic) = task {
            was_open = self.watch(topic).is_open();
            self.watch(topic).set_open(false);
            if was_open && has_lasted {
                self.tasks.slot(task).failures = 0;
            }
        }
        match (task, &failure) {
            (Task::Follow(topic), Failure::Expired) => self.on_expired(topic, now),
            (Task::Follow(topic), Failure::Frozen) => {
                self.watch(topic).on_frozen();
                self.leave(failure, now);
            }
            (_, Failure::Refused { .. }) => self.on_refusal(task, failure, now),
            // One broken connection says little of the server. The next attempt tells.
            (Task::Follow(_), _) if !was_open => {
                let due = self.back_off(task, now);
                self.schedule(task, Some(due));
                self.leave(failure, now);
            }
            (Task::Connect | Task::Heartbeat, _) => self.leave(failure, now),
            _ => _ = self.retry(task, failure, now),
        }
    }

    fn on_expired(&mut self, topic: Topic, now: Moment) {
        tracing::info!("listing again, since our version of {topic:?} has expired");
        self.on_answer();
        let due = self.back_off(Task::Follow(topic), now);
        match topic {
            Topic::OwnNode => self.list_again(&[topic], due),
            // A list that runs out of time takes no other with it.
            _ if self.watch(topic).is_unlisted() => self.list_again(&[topic], due),
            _ => self.list_again(&[Topic::Services, Topic::Slices], due),
        }
    }

    fn on_refusal(&mut self, task: Task, failure: Failure, now: Moment) {
        let Failure::Refused { code, .. } = failure else {
            return;
        };
        let is_server_error = code >= StatusCode::INTERNAL_SERVER_ERROR.as_u16();
        self.on_answer();
        if task == Task::Heartbeat && !is_server_error {
            // It is alive, if unwilling to say so.
            self.tasks.slot(task).error = None;
            return self.on_alive(false, now);
        }
        let mut due = self.retry(task, failure.clone(), now);
        if task == Task::Heartbeat {
            due = now + HEARTBEAT_INTERVAL;
            self.schedule(task, Some(due));
        }
        if !matches!(task, Task::Follow(_) | Task::Heartbeat) {
            return;
        }
        let is_persistent = self.tasks.slot(task).failures.is_multiple_of(REFUSALS);
        let has_open_watch = self.watches.iter().any(Watch::is_open);
        if is_persistent && task == Task::Heartbeat {
            // If etcd is away, the others are no better.
            self.schedule(Task::TryOther, Some(now));
        } else if is_persistent && (!has_open_watch || is_server_error && self.servers.has_others())
        {
            self.leave(failure, now);
        } else if code == StatusCode::UNAUTHORIZED {
            // The credentials may have been replaced.
            self.reconnect(due, now);
        }
        self.hand_over_lists(now);
    }

    /// Repeats only this request, and returns when.
    fn retry(&mut self, task: Task, failure: Failure, now: Moment) -> Moment {
        let mut due = self.back_off(task, now);
        if let Failure::Refused { retry_after, .. } = failure {
            due = due + retry_after;
        }
        self.errors += 1;
        self.tasks.slot(task).error = Some(failure);
        self.schedule(task, Some(due));
        due
    }

    fn leave(&mut self, failure: Failure, now: Moment) {
        self.errors += 1;
        self.left_because = Some((self.server().url.clone(), failure));
        // etcd is restored while all apiservers are down, and may then pass our version before we
        // see it. Nothing would show that the history is another.
        if self.servers.leave(&mut self.rng) {
            self.list_again(&TOPICS, now);
        }
        let wait = backoff(self.servers.failed_rounds(), &mut self.rng);
        self.reconnect(now + wait, now);
    }
}
