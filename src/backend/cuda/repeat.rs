//! A loop in a graph: a while node, with a test before it and one after each round.
//!
//! Each pass through a while node costs about 3 µs, which is more than a few small kernels do. So a
//! body of only those holds several rounds, and the test that ends the loop switches off the kernels
//! that are left in its pass. Nothing but kernels can be switched, and an if node costs as much as a pass.
//!
//! Every function here needs the context to be current.

use super::api::{self, WhileNode, call, check};
use super::api::{CUcontext, CUgraph, CUgraphNode};
use crate::Result;
use crate::backend::{Node, Repeat, Value};
use crate::types::grid::Geometry;
use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;
use std::sync::OnceLock;

/// More would make a long loop quicker still, but every loop pays for the rounds that it switches off.
const ROUNDS_IN_A_PASS: usize = 4;
const MAX_KERNELS: usize = 4;
/// As `kernels/repeat.ptx` has it.
const MAX_SWITCHES: usize = 12;
const _: () = assert!((ROUNDS_IN_A_PASS - 1) * MAX_KERNELS <= MAX_SWITCHES);
const DEVICE_UPDATABLE: c_uint = 13;

type CreateCondition = unsafe extern "C" fn(*mut u64, CUgraph, CUcontext, c_uint, c_uint) -> c_int;
type AddNode = unsafe extern "C" fn(
    *mut CUgraphNode,
    CUgraph,
    *const CUgraphNode,
    usize,
    *mut WhileNode,
) -> c_int;

/// The calls for while nodes, if the driver can also switch kernels, as that of CUDA 12.4 can.
pub(super) fn calls() -> Option<(CreateCondition, AddNode)> {
    static CALLS: OnceLock<Option<(CreateCondition, AddNode)>> = OnceLock::new();
    *CALLS.get_or_init(|| {
        let mut version = 0;
        // SAFETY: the output is a local, and these are the signatures in the versions asked for.
        unsafe {
            api::cuDriverGetVersion(&mut version);
            let create = api::optional(c"cuGraphConditionalHandleCreate", 12030);
            create.zip(api::optional(c"cuGraphAddNode", 12020)).filter(|_| version >= 12040)
        }
    })
}

/// How many rounds of these nodes one pass should hold.
pub(super) fn rounds_in_a_pass(nodes: &[Node]) -> usize {
    let is_plain =
        |node: &Node| matches!(node, Node::Launch { geometry, .. } if geometry.is_plain());
    if nodes.len() <= MAX_KERNELS && nodes.iter().all(is_plain) { ROUNDS_IN_A_PASS } else { 1 }
}

#[derive(Default)]
pub(super) struct Loop {
    condition: u64,
    /// The one before the loop, and then the one after each round of a pass.
    pub tests: Vec<CUgraphNode>,
    /// For each round but the first, the device's handles to its kernels.
    switches: Vec<Vec<u64>>,
}

impl Loop {
    /// # Safety
    /// The graph is live.
    pub unsafe fn new(graph: CUgraph, context: CUcontext) -> Result<Self> {
        let ((create, _), mut new) = (calls().expect("the caller has asked"), Self::default());
        // SAFETY: the caller's promise.
        check("cuGraphConditionalHandleCreate", unsafe {
            create(&mut new.condition, graph, context, 0, 0)
        })?;
        Ok(new)
    }

    /// Adds the while node after the first test, and returns its body.
    ///
    /// # Safety
    /// The graph is the one that it was made for, and has that test.
    pub unsafe fn add_body(&self, graph: CUgraph, context: CUcontext) -> Result<CUgraph> {
        let ((_, add), mut node) =
            (calls().expect("the caller has asked"), WhileNode::new(self.condition, context));
        // SAFETY: the caller's promise; the driver gives one body.
        unsafe {
            check(
                "cuGraphAddNode",
                add(&mut null_mut(), graph, self.tests.as_ptr(), 1, &mut node),
            )?;
            Ok(*node.bodies)
        }
    }

    /// Lets the tests switch the kernels of the next round but the first.
    ///
    /// # Safety
    /// They are live kernel nodes.
    pub unsafe fn add_switches(
        &mut self,
        kernels: impl Iterator<Item = CUgraphNode>,
    ) -> Result<()> {
        let switch = |kernel| {
            // `CUlaunchAttributeValue`: whether it is updatable, and then its handle.
            let mut value = [1u64, 0, 0, 0, 0, 0, 0, 0];
            // SAFETY: the caller's promise; the value has the union's size.
            unsafe {
                call!(cuGraphKernelNodeSetAttribute(
                    kernel,
                    DEVICE_UPDATABLE,
                    value.as_ptr().cast()
                ))?;
                call!(cuGraphKernelNodeGetAttribute(
                    kernel,
                    DEVICE_UPDATABLE,
                    value.as_mut_ptr().cast()
                ))?;
            }
            Ok(value[1])
        };
        self.switches.push(kernels.map(switch).collect::<Result<_>>()?);
        Ok(())
    }

    /// The launch of one of the tests. The first switches every round on, and each other may switch
    /// the next one off.
    pub fn test(&self, index: usize, repeat: &Repeat) -> Node {
        let Repeat { test, flag, flag_bytes, rounds, max_rounds } = *repeat;
        let mut switches = match index {
            0 => self.switches.concat(),
            _ => self.switches.get(index - 1).cloned().unwrap_or_default(),
        };
        let words = [
            self.condition,
            flag,
            flag_bytes,
            rounds,
            max_rounds,
            (index == 0).into(),
            switches.len() as u64,
        ];
        switches.resize(MAX_SWITCHES, 0);
        let bytes =
            |words: &[u64]| words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Value>();
        let arguments = words.chunks(1).chain([&switches[..]]).map(bytes).collect();
        let geometry = Geometry {
            blocks: [1; 3],
            threads: [1; 3],
            shared_bytes: 0,
            cooperative: false,
            cluster: [0; 3],
        };
        Node::Launch { function: test, geometry, arguments }
    }
}
