//! A graph, whose nodes run one at a time.
//!
//! They run in an order that is as unlike the recorded one as the edges allow. So work that a GPU
//! would wrongly run side by side gives a wrong result here too.

use crate::backend::Node;

pub(super) struct Graph {
    pub nodes: Vec<Node>,
    order: Vec<usize>,
}

impl Graph {
    pub fn new(nodes: &[Node], edges: &[Vec<usize>]) -> Self {
        let mut followers = vec![vec![]; nodes.len()];
        for (node, before) in edges.iter().enumerate() {
            before.iter().for_each(|&earlier| followers[earlier].push(node));
        }
        let mut missing: Vec<_> = edges.iter().map(Vec::len).collect();
        let mut ready: std::collections::BinaryHeap<_> =
            (0..nodes.len()).filter(|&node| missing[node] == 0).collect();
        let mut order = vec![];
        while let Some(latest) = ready.pop() {
            order.push(latest);
            for &follower in &followers[latest] {
                missing[follower] -= 1;
                ready.extend((missing[follower] == 0).then_some(follower));
            }
        }
        Self { nodes: nodes.to_vec(), order }
    }

    pub fn in_order(&self) -> impl Iterator<Item = &Node> {
        self.order.iter().map(|&node| &self.nodes[node])
    }
}
