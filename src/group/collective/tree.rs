//! The k-nomial tree over `0..size`, in which each subtree is a range that starts at its root.

use std::ops::Range;

/// Clears the lowest digit that is not zero.
pub(super) fn parent(node: usize, radix: usize) -> Option<usize> {
    let mut unit = radix;
    while node > 0 && node.is_multiple_of(unit) {
        unit *= radix;
    }
    (node > 0).then(|| node - node % unit)
}

/// The subtrees of the node's children, in ascending order.
pub(super) fn subtrees(node: usize, size: usize, radix: usize) -> Vec<Range<usize>> {
    let (mut subtrees, mut unit) = (Vec::new(), 1);
    while unit < size && node.is_multiple_of(unit * radix) {
        let children = (1..radix).map(|digit| node + digit * unit).filter(|&child| child < size);
        subtrees.extend(children.map(|child| child..size.min(child + unit)));
        unit *= radix;
    }
    subtrees
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_of_the_tree_meets_each_node_once_and_in_order() {
        fn walk(range: Range<usize>, size: usize, radix: usize) -> Vec<usize> {
            let mut nodes = vec![range.start];
            for subtree in subtrees(range.start, size, radix) {
                assert_eq!(parent(subtree.start, radix), Some(range.start));
                nodes.extend(walk(subtree, size, radix));
            }
            assert_eq!(nodes, Vec::from_iter(range));
            nodes
        }
        for radix in [2, 8] {
            assert_eq!(parent(0, radix), None);
            (1..130).chain([1024]).for_each(|size| drop(walk(0..size, size, radix)));
        }
    }
}
