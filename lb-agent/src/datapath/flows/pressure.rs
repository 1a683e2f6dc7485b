//! What the flow tables have lacked in the last minute, for `status`.

use std::collections::VecDeque;

use lb_common::Counter;

use crate::problem::Problem;

/// One reading is taken each second.
const READINGS: usize = 61;

/// Each counter, with what it counts and the cure.
const SIGNS: [(Counter, &str, &str); 4] = [
    (
        Counter::DropPortsExhausted,
        "new flows were dropped because no source port toward their backend was free",
        "add backends",
    ),
    (
        Counter::FlowTableFull,
        "attempts to store an established flow found the table full",
        "raise --max-flows",
    ),
    (
        Counter::DropNoRoom,
        "new flows were dropped because established ones filled both tables",
        "raise --max-flows",
    ),
    (
        Counter::EvictedWaiting,
        "young flows had to make way while they awaited a packet",
        "unless this is a flood, raise --max-recent-flows",
    ),
];

#[derive(Default)]
pub struct Pressure(VecDeque<[u64; SIGNS.len()]>);

impl Pressure {
    pub fn read(&mut self, total: impl Fn(Counter) -> u64) {
        if self.0.len() == READINGS {
            self.0.pop_front();
        }
        self.0.push_back(SIGNS.map(|(counter, ..)| total(counter)));
    }

    pub fn problems(&self) -> Vec<Problem> {
        let (Some(first), Some(last)) = (self.0.front(), self.0.back()) else {
            return Vec::new();
        };
        let growth = first
            .iter()
            .zip(last)
            .map(|(first, last)| last.saturating_sub(*first));
        growth
            .zip(SIGNS)
            .filter(|(count, _)| *count > 0)
            .map(|(count, (_, text, cure))| {
                Problem::new(format!("in the last minute, {count} {text}"), cure)
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_shows_for_a_minute_and_one_before_the_start_never_does() {
        let mut pressure = Pressure::default();
        let mut read = |exhausted| {
            pressure.read(|counter| match counter {
                Counter::DropPortsExhausted => exhausted,
                _ => 7,
            });
            pressure.problems()
        };
        assert_eq!(read(100), []);
        for _ in 0..60 {
            let problems = read(103);
            assert_eq!(problems.len(), 1);
            assert!(
                problems[0].finding.contains("3 new flows")
                    && problems[0].finding.contains("source port")
            );
        }
        assert_eq!(read(103), []);
    }
}
