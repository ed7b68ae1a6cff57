//! The backend's graph for a recording, which is built by the first replay and changed by later ones.

use super::footprint::Addresses;
use super::step::Step;
use crate::backend::{Change, Node, Raw, Repeat, Resource};
use crate::driver::Driver;
use crate::driver::owned::OwnedResource;
use crate::session::command::Command;
use crate::{Error, Result};
use std::sync::Arc;

/// What a graph must do.
pub(super) struct Plan<'a> {
    pub steps: &'a [Step],
    pub edges: &'a [Vec<usize>],
    /// Counts the changes to the steps.
    pub version: u64,
    pub addresses: Addresses,
    pub repeat: Option<Repeat>,
    /// How many times the session has given memory back to the driver.
    pub releases: u64,
}

#[derive(Default)]
pub(super) enum Graph {
    #[default]
    Unbuilt,
    Built(Box<Built>),
    /// The driver can't put these steps into such a graph.
    Refused,
}

pub(super) struct Built {
    raw: Raw,
    _owned: OwnedResource,
    nodes: Vec<Node>,
    version: u64,
    addresses: Addresses,
    repeat: Option<Repeat>,
    /// The plan's `releases` when the graph was built.
    releases: u64,
}

impl Plan<'_> {
    fn nodes(&self) -> Vec<Node> {
        self.steps.iter().map(|step| step.node(|span| self.addresses.of(span))).collect()
    }

    /// Whether the driver may refuse the graph: a borrower's graph that allocates can't be part of
    /// another, and a loop takes only some kinds of work.
    fn may_be_refused(&self) -> bool {
        self.repeat.is_some()
            || self.steps.iter().any(|step| matches!(step.command, Command::Foreign(_)))
    }
}

impl Built {
    /// Whether a node may refer to a driver allocation that is gone. A copy or a fill refers to the
    /// allocation, not only to its address, so this can happen once its buffer has moved or been
    /// swapped, and any memory has gone back to the driver.
    fn may_dangle(&self, plan: &Plan<'_>) -> bool {
        plan.releases != self.releases
            && (plan.version, &plan.addresses) != (self.version, &self.addresses)
            && self.nodes.iter().any(|node| matches!(node, Node::Copy { .. } | Node::Fill { .. }))
    }

    fn change(&mut self, driver: &Driver, plan: &Plan<'_>) -> Result<()> {
        let change = |part: Change<'_>| {
            // SAFETY: steps change only in addresses and values, and the graph is borrowed exclusively.
            driver.call(|backend| unsafe { backend.change_graph(self.raw, part) })
        };
        if let Some(repeat) = plan.repeat.as_ref().filter(|_| plan.repeat != self.repeat) {
            change(Change::Repeat(repeat))?;
            self.repeat = plan.repeat;
        }
        if (plan.version, &plan.addresses) != (self.version, &self.addresses) {
            let nodes = plan.nodes();
            let mut changed = (0..nodes.len()).filter(|&index| nodes[index] != self.nodes[index]);
            changed.try_for_each(|index| change(Change::Node(index, &nodes[index])))?;
            (self.nodes, self.version, self.addresses) =
                (nodes, plan.version, plan.addresses.clone());
        }
        Ok(())
    }
}

impl Graph {
    /// Builds or changes the graph to match the plan, and returns it. `None` if the driver refuses.
    pub fn prepare(&mut self, driver: &Arc<Driver>, plan: Plan<'_>) -> Result<Option<Raw>> {
        match self {
            Self::Refused => return Ok(None),
            Self::Built(built) => {
                // The driver changes no strided copy in place.
                if !built.may_dangle(&plan) && built.change(driver, &plan).is_ok() {
                    return Ok(Some(built.raw));
                }
                *self = Self::Unbuilt;
            }
            Self::Unbuilt => {}
        }
        let nodes = plan.nodes();
        // SAFETY: the steps keep their kernels and graphs alive.
        let built = driver.call(|backend| unsafe {
            backend.build_graph(&nodes, plan.edges, plan.repeat.as_ref())
        });
        let raw = match built {
            Err(error @ Error::Driver { .. })
                if plan.may_be_refused() && !error.is_drivers_shortage() =>
            {
                *self = Self::Refused;
                return Ok(None);
            }
            built => built?,
        };
        // SAFETY: it was just made, and a graph can be released at any time.
        let _owned = unsafe { OwnedResource::new(driver, Resource::Graph(raw)) };
        let Plan { version, addresses, repeat, releases, .. } = plan;
        *self = Self::Built(Box::new(Built {
            raw,
            _owned,
            nodes,
            version,
            addresses,
            repeat,
            releases,
        }));
        Ok(Some(raw))
    }

    pub fn state(&self) -> &'static str {
        match self {
            Self::Unbuilt => "not built",
            Self::Built(_) => "built",
            Self::Refused => "refused by the driver",
        }
    }
}
