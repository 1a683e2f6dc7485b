//! Running the table in one lab.

use std::any::Any;
use std::time::Instant;
use std::{env, thread};

use lb_tests::Builder;

use crate::world::World;

/// One behaviour. It makes its own Services, so it depends on no other row.
pub struct Row {
    name: &'static str,
    check: fn(&World),
    alone: bool,
    difference: Option<&'static str>,
}

/// A [`Row`] named after its function.
macro_rules! row {
    ($check:ident) => {
        $crate::table::Row::new(stringify!($check), $check)
    };
}
pub(crate) use row;

impl Row {
    pub const fn new(name: &'static str, check: fn(&World)) -> Self {
        Self {
            name,
            check,
            alone: false,
            difference: None,
        }
    }

    /// It changes or saturates a node, so it runs after the others, by itself.
    pub const fn alone(self) -> Self {
        Self {
            alone: true,
            ..self
        }
    }

    /// It expects something else of Holdfast than of kube-proxy, on purpose.
    pub const fn differs(self, how: &'static str) -> Self {
        Self {
            difference: Some(how),
            ..self
        }
    }

    /// Runs it, and says why it failed.
    fn failure(&self, world: &World) -> Option<String> {
        let start = Instant::now();
        let result = thread::scope(|scope| {
            let thread = thread::Builder::new().name(self.name.to_owned());
            thread
                .spawn_scoped(scope, || (self.check)(world))
                .expect("start a thread")
                .join()
        });
        let verdict = if result.is_ok() { "ok" } else { "FAILED" };
        let note = self
            .difference
            .map(|how| format!(" (differs: {how})"))
            .unwrap_or_default();
        println!(
            "{verdict:>6} {:4.1} s  {}{note}",
            start.elapsed().as_secs_f32(),
            self.name
        );
        result
            .err()
            .map(|panic| format!("{}: {}", self.name, message(&*panic)))
    }
}

/// Runs every row, and then fails with a list of those that failed.
pub fn run(builder: Builder, table: &[&[Row]]) {
    let filter = env::var("LAB_ROWS").unwrap_or_default();
    let rows = table
        .iter()
        .copied()
        .flatten()
        .filter(|row| row.name.contains(&filter));
    let (alone, together): (Vec<_>, Vec<_>) = rows.partition(|row| row.alone);
    assert!(
        alone.len() + together.len() > 0,
        "no row is named like {filter}"
    );

    let world = &World::start(builder);
    let mut failures: Vec<_> = thread::scope(|scope| {
        let running: Vec<_> = together
            .iter()
            .map(|row| scope.spawn(|| row.failure(world)))
            .collect();
        running
            .into_iter()
            .filter_map(|row| row.join().expect("caught already"))
            .collect()
    });
    failures.extend(alone.iter().filter_map(|row| row.failure(world)));
    assert!(
        failures.is_empty(),
        "{} rows failed:\n{}",
        failures.len(),
        failures.join("\n")
    );
}

fn message(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("panicked")
}
