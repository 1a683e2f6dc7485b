//! When the outbox sends what.

use std::time::Duration;

use super::{add, name, policy};
use crate::{
    allocation::{
        objects::{Cluster, Obstacle, Reservations},
        outbox::{Content, Outbox, Outcome, Write},
        plan::plan,
    },
    health::Moment,
};

/// Plans anew each second for ten minutes, and returns all that was sent.
fn sent(pool: &str, cluster: &Cluster, answer: impl Fn(&Write) -> Outcome) -> Vec<Write> {
    let (mut outbox, mut sent) = (Outbox::default(), Vec::new());
    for second in 0..600 {
        let now = Moment::START + Duration::from_secs(second);
        let plan = plan(&policy(pool), cluster, &Reservations::new());
        outbox.follow(plan, cluster, now);
        while let Some(write) = outbox.start(now) {
            outbox.finish(&write, answer(&write), now);
            sent.push(write);
        }
    }
    sent
}

#[test]
fn a_lasting_obstacle_is_reported_once() {
    let mut cluster = Cluster::default();
    add(&mut cluster, "waiting");
    assert_eq!(sent("2001:db8::1", &cluster, |_| Outcome::Done).len(), 1);
}

#[test]
fn a_refused_status_is_reported_once_and_retried_ever_more_slowly() {
    let mut cluster = Cluster::default();
    add(&mut cluster, "bad");
    add(&mut cluster, "good");
    let is_doomed =
        |write: &Write| write.service == name("bad") && matches!(write.content, Content::Status(_));
    let sent = sent("192.0.2.0/24", &cluster, |write| match is_doomed(write) {
        true => Outcome::Refused(format!("request {}", fastrand::u64(..))),
        false => Outcome::Done,
    });
    let (attempts, others): (Vec<_>, Vec<_>) = sent.into_iter().partition(is_doomed);
    assert!((20..30).contains(&attempts.len()), "{}", attempts.len());
    let [good, warning] = &others[..] else {
        panic!("{others:?}");
    };
    assert_eq!(good.service, name("good"));
    assert!(matches!(
        warning.content,
        Content::Warning(Obstacle::Refused(_))
    ));
}

#[test]
fn a_new_write_goes_before_those_that_have_failed() {
    let (mut cluster, mut outbox) = (Cluster::default(), Outbox::default());
    let (policy, later) = (
        policy("192.0.2.0/24"),
        Moment::START + Duration::from_secs(1),
    );
    for index in 0..50 {
        add(&mut cluster, &format!("failing-{index}"));
    }
    let plan = |cluster: &Cluster| plan(&policy, cluster, &Reservations::new());
    outbox.follow(plan(&cluster), &cluster, Moment::START);
    while let Some(write) = outbox.start(Moment::START) {
        outbox.finish(&write, Outcome::Failed, Moment::START);
    }
    add(&mut cluster, "new");
    outbox.follow(plan(&cluster), &cluster, later);
    let started = Vec::from_iter(std::iter::from_fn(|| outbox.start(later)));
    assert_eq!((&started[0].service, started.len()), (&name("new"), 16));
}
