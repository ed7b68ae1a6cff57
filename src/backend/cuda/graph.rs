//! Graphs, built node by node so that each node can be changed afterwards.
//!
//! Every function here needs the context to be current.

use super::api::{self, KernelNode, MemsetNode, WhileNode, call, check};
use super::strided;
use crate::backend::{Change, Node, Raw, Repeat, addresses};
use crate::types::grid::Geometry;
use crate::{Error, Result};
use cust::sys::{CUcontext, CUgraph, CUgraphExec, CUgraphNode, CUstream};
use smallvec::SmallVec;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{from_ref, null, null_mut};

const RELAXED_CAPTURE: c_int = 2;

type Nodes = SmallVec<[CUgraphNode; 1]>;
type CreateCondition = unsafe extern "C" fn(*mut u64, CUgraph, CUcontext, c_uint, c_uint) -> c_int;
type AddNode = unsafe extern "C" fn(
    *mut CUgraphNode,
    CUgraph,
    *const CUgraphNode,
    usize,
    *mut WhileNode,
) -> c_int;

pub(super) struct Graph {
    context: CUcontext,
    template: CUgraph,
    executable: CUgraphExec,
    /// The driver's nodes for each of ours, in a chain.
    nodes: Vec<Nodes>,
    /// A loop's condition, and its tests before the first round and after each.
    condition: u64,
    tests: Nodes,
}

/// One of the driver's nodes.
enum Part<'a> {
    Empty,
    Kernel(&'a KernelNode, bool),
    Copy(&'a api::Copy3d),
    Fill(&'a MemsetNode),
    Child(CUgraph),
}

/// The calls that loops need, which came with CUDA 12.3.
pub(super) fn loop_calls() -> Option<(CreateCondition, AddNode)> {
    // SAFETY: these are the signatures in the versions asked for.
    unsafe {
        api::optional(c"cuGraphConditionalHandleCreate", 12030)
            .zip(api::optional(c"cuGraphAddNode", 12020))
    }
}

fn kernel_parts(
    function: Raw,
    geometry: Geometry,
    arguments: &[*const c_void],
    each: &mut dyn FnMut(Part<'_>) -> Result<()>,
) -> Result<()> {
    let Geometry { blocks, threads, shared_bytes, cooperative } = geometry;
    let (function, arguments) = (function as _, arguments.as_ptr());
    let node = KernelNode { function, blocks, threads, shared_bytes, arguments, extra: null() };
    each(Part::Kernel(&node, cooperative))
}

/// How many parts there are does not depend on addresses or values.
///
/// # Safety
/// A graph that the node names is live.
unsafe fn parts(node: &Node, each: &mut dyn FnMut(Part<'_>) -> Result<()>) -> Result<()> {
    match *node {
        Node::Empty => each(Part::Empty),
        Node::Launch { function, geometry, ref arguments } => {
            kernel_parts(function, geometry, &addresses(arguments), each)
        }
        Node::Copy { to, from, ref copy, direction } => {
            strided::copy_nodes([to, from], copy, direction, &mut |node| each(Part::Copy(node)))
        }
        Node::Fill { to, ref layout, pattern, width } => {
            strided::fill_nodes(to, layout, pattern, width, &mut |node| each(Part::Fill(node)))
        }
        // SAFETY: the caller's promise.
        Node::Graph(child) => each(Part::Child(unsafe { &*(child as *const Graph) }.template)),
    }
}

fn test_part(
    repeat: &Repeat,
    condition: u64,
    is_first: bool,
    each: &mut dyn FnMut(Part<'_>) -> Result<()>,
) -> Result<()> {
    let Repeat { test, flag, flag_bytes, rounds, max_rounds } = *repeat;
    let values = [condition, flag, flag_bytes, rounds, max_rounds, is_first.into()];
    let one = Geometry { blocks: [1; 3], threads: [1; 3], shared_bytes: 0, cooperative: false };
    kernel_parts(test, one, &values.each_ref().map(|value| from_ref(value).cast()), each)
}

impl Graph {
    fn over(context: CUcontext, template: CUgraph) -> Self {
        let (executable, tests) = (null_mut(), Nodes::new());
        Self { context, template, executable, nodes: vec![], condition: 0, tests }
    }

    /// # Safety
    /// As for `Backend::build_graph`.
    pub unsafe fn build(
        context: CUcontext,
        nodes: &[Node],
        edges: &[Vec<usize>],
        repeat: Option<&Repeat>,
    ) -> Result<Self> {
        let mut graph = Self::over(context, null_mut());
        // SAFETY: the caller's promise. Each node follows only nodes of its own graph.
        unsafe {
            call!(cuGraphCreate(&mut graph.template, 0))?;
            let body = repeat.map_or(Ok(graph.template), |repeat| graph.add_loop(repeat))?;
            for (node, before) in nodes.iter().zip(edges) {
                let (before, mut chain) = (graph.ends_of(before.iter().copied()), Nodes::new());
                parts(node, &mut |part| {
                    let after = chain.last().map_or(&before[..], std::slice::from_ref);
                    graph.add(body, after, part).map(|added| chain.push(added))
                })?;
                graph.nodes.push(chain);
            }
            if let Some(repeat) = repeat {
                let mut is_end = vec![true; nodes.len()];
                edges.iter().flatten().for_each(|&followed| is_end[followed] = false);
                graph.add_test(
                    body,
                    &graph.ends_of((0..nodes.len()).filter(|&at| is_end[at])),
                    repeat,
                )?;
            }
            graph.instantiated()
        }
    }

    fn ends_of(&self, nodes: impl Iterator<Item = usize>) -> Nodes {
        nodes.filter_map(|node| self.nodes[node].last().copied()).collect()
    }

    /// # Safety
    /// The template is live.
    unsafe fn instantiated(mut self) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuGraphInstantiateWithFlags(&mut self.executable, self.template, 0)) }?;
        Ok(self)
    }

    /// Returns the loop's body.
    ///
    /// # Safety
    /// The template is live and empty, and the test is a live function.
    unsafe fn add_loop(&mut self, repeat: &Repeat) -> Result<CUgraph> {
        let (create_condition, add_node) = loop_calls().expect("the caller has asked");
        // SAFETY: the caller's promise; the driver gives one body.
        unsafe {
            let code = create_condition(&mut self.condition, self.template, self.context, 0, 0);
            check("cuGraphConditionalHandleCreate", code)?;
            self.add_test(self.template, &[], repeat)?;
            let mut node = WhileNode::new(self.condition, self.context);
            let code = add_node(&mut null_mut(), self.template, self.tests.as_ptr(), 1, &mut node);
            check("cuGraphAddNode", code).map(|()| *node.bodies)
        }
    }

    /// # Safety
    /// As for `add`.
    unsafe fn add_test(
        &mut self,
        to: CUgraph,
        after: &[CUgraphNode],
        repeat: &Repeat,
    ) -> Result<()> {
        test_part(repeat, self.condition, self.tests.is_empty(), &mut |part| {
            // SAFETY: the caller's promise.
            unsafe { self.add(to, after, part) }.map(|test| self.tests.push(test))
        })
    }

    /// # Safety
    /// What the part names is live, and `after` are nodes of `to`.
    unsafe fn add(
        &self,
        to: CUgraph,
        after: &[CUgraphNode],
        part: Part<'_>,
    ) -> Result<CUgraphNode> {
        let (mut node, count, context) = (null_mut(), after.len(), self.context);
        let after = if count == 0 { null() } else { after.as_ptr() };
        // SAFETY: the caller's promise; the output is a local.
        unsafe {
            match part {
                Part::Empty => call!(cuGraphAddEmptyNode(&mut node, to, after, count)),
                Part::Kernel(kernel, _) => {
                    call!(cuGraphAddKernelNode(&mut node, to, after, count, kernel))
                }
                Part::Copy(copy) => {
                    call!(cuGraphAddMemcpyNode(&mut node, to, after, count, copy, context))
                }
                Part::Fill(fill) => {
                    call!(cuGraphAddMemsetNode(&mut node, to, after, count, fill, context))
                }
                Part::Child(child) => {
                    call!(cuGraphAddChildGraphNode(&mut node, to, after, count, child))
                }
            }?;
            if let Part::Kernel(_, true) = part {
                let api::LaunchAttribute { id: [id, _], value } = &api::COOPERATIVE;
                call!(cuGraphKernelNodeSetAttribute(node, *id, value.as_ptr()))?;
            }
        }
        Ok(node)
    }

    /// # Safety
    /// As for `Backend::change_graph`.
    pub unsafe fn change(&self, change: Change<'_>) -> Result<()> {
        let (graph, context) = (self.executable, self.context);
        let mut nodes = match change {
            Change::Node(index, _) => self.nodes[index].iter(),
            Change::Repeat(_) => self.tests.iter(),
        };
        let mut set = |part: Part<'_>| {
            let node = *nodes.next().expect("it has as many parts as it had");
            // SAFETY: the caller's promise.
            unsafe {
                match part {
                    Part::Kernel(kernel, _) => {
                        call!(cuGraphExecKernelNodeSetParams(graph, node, kernel))
                    }
                    Part::Copy(copy) => {
                        call!(cuGraphExecMemcpyNodeSetParams(graph, node, copy, context))
                    }
                    Part::Fill(fill) => {
                        call!(cuGraphExecMemsetNodeSetParams(graph, node, fill, context))
                    }
                    Part::Empty | Part::Child(_) => Ok(()),
                }
            }
        };
        match change {
            // SAFETY: the caller's promise.
            Change::Node(_, node) => unsafe { parts(node, &mut set) },
            Change::Repeat(repeat) => [true, false]
                .into_iter()
                .try_for_each(|is_first| test_part(repeat, self.condition, is_first, &mut set)),
        }
    }

    /// # Safety
    /// As for `Backend::enqueue`.
    pub unsafe fn launch(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuGraphLaunch(self.executable, stream)) }
    }

    /// # Safety
    /// As for `Backend::capture_graph`.
    pub unsafe fn capture(
        context: CUcontext,
        stream: CUstream,
        work: &mut dyn FnMut(),
    ) -> Result<Option<Self>> {
        let (mut graph, mut count) = (Self::over(context, null_mut()), 0);
        // SAFETY: the caller's promise; the outputs are locals.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream, RELAXED_CAPTURE))?;
            work();
            call!(cuStreamEndCapture(stream, &mut graph.template)).map_err(spoilt)?;
            call!(cuGraphGetNodes(graph.template, null_mut(), &mut count))?;
            (count > 0).then(|| graph.instantiated()).transpose()
        }
    }
}

fn spoilt(error: Error) -> Error {
    let Error::Driver { reason, code, .. } = error else { return error };
    let reason = format!(
        "it did what no graph can hold, such as waiting for its stream: {reason} (CUDA error \
         {code}); let it only queue work, or call `lend` between two replays"
    );
    Error::Unsupported { what: "recording this borrower", reason }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it owns both. The driver keeps what is still running.
        unsafe {
            if !self.executable.is_null() {
                api::cuGraphExecDestroy(self.executable);
            }
            if !self.template.is_null() {
                api::cuGraphDestroy(self.template);
            }
        }
    }
}
