//! The rows of the table, and the tests that they make in one lab.

use lb_tests::Builder;
use lb_tests::harness::{Group, Test};

use crate::world::World;

/// One behaviour. It makes its own Services, so it depends on no other row.
pub struct Row {
    name: &'static str,
    check: fn(&World),
    alone: bool,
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
        }
    }

    /// It runs after the others, by itself, because it changes or saturates a node, or because a pod
    /// calls another node's NodePort in it. At every sync that other rows cause, kube-proxy deletes
    /// the UDP conntrack entry that masquerades such a call, and an answer on its way is then lost.
    pub const fn alone(self) -> Self {
        Self {
            alone: true,
            ..self
        }
    }

    /// It expects something else of Holdfast than of kube-proxy, on purpose. The text is for those
    /// who read the table.
    pub const fn differs(self, _how: &'static str) -> Self {
        self
    }

    fn test(&self) -> Test<World> {
        let test = Test::new(self.name, self.check);
        if self.alone { test } else { test.concurrent() }
    }
}

/// A test for every row, all in one lab.
pub fn group(lab: Builder, table: &[&[Row]]) -> Group {
    let rows = table.iter().copied().flatten();
    Group::sharing(|| World::start(lab), rows.map(Row::test))
}
