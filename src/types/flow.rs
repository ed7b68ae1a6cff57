//! What a kernel may do with the addresses that it is given, and with those that it finds in memory.

use super::param::Param;
use super::shape::{Kind, Shape};

/// What a kernel may do by way of one parameter, or of its module's variables.
///
/// Each array goes by depth. Depth 0 is the argument's own words, depth 1 the words that those point to,
/// and depth 2 all that are further on.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(crate) struct Flow {
    /// Whether words of that depth are used as addresses.
    pub follows: [bool; 3],
    /// Whether words of that depth are written to memory.
    pub stores: [bool; 3],
    /// Whether such words are written where the words of that depth point.
    pub receives: [bool; 2],
    /// Whether the parameter's type does not say what it points to, so that the buffer's own type decides
    /// whether that can hold addresses.
    pub by_element: bool,
}

/// What a kernel's source shows that it may do.
#[derive(Debug, Default, Clone, Copy, PartialEq, miniserde::Serialize, miniserde::Deserialize)]
pub(crate) struct Habits {
    /// Take a pointer from where no type shows one.
    pub makes_pointers: bool,
    /// Keep a pointer there.
    pub hides_pointers: bool,
    /// Use volatile memory.
    pub polls: bool,
}

impl Habits {
    pub const ANY: Self = Self { makes_pointers: true, hides_pointers: true, polls: true };
}

/// Whether memory of some type holds addresses.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub(crate) enum Holds {
    Never,
    /// It is made of bytes or of 64-bit integers, or its type is not known.
    Maybe,
    Surely,
}

/// What an upload's bytes are.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Uploaded {
    /// The library's own, whose addresses it has noted.
    Noted,
    /// The caller's elements.
    Elements(Holds),
}

impl Shape {
    /// Only an `element!` struct knows its fields here. Any other struct gives `Maybe`.
    #[inline(always)]
    pub(crate) fn holds(&self) -> Holds {
        match self.kind {
            Kind::Pointer | Kind::Arena => Holds::Surely,
            Kind::Unknown | Kind::Void => Holds::Maybe,
            Kind::Struct => self.fields_hold(),
            Kind::Signed | Kind::Unsigned | Kind::Integer | Kind::Word
                if matches!(self.lane, 1 | 8) =>
            {
                Holds::Maybe
            }
            _ => Holds::Never,
        }
    }

    fn fields_hold(&self) -> Holds {
        self.fields().iter().map(|field| field.of.shape().holds()).max().unwrap_or(Holds::Maybe)
    }

    /// Whether any part of it may hold an address, although it is no pointer.
    pub(crate) fn has_wide_integers(&self) -> bool {
        self.holds() == Holds::Maybe
            || self.fields().iter().any(|field| field.of.shape().has_wide_integers())
    }
}

impl Flow {
    /// All that a parameter's type allows. Integers count as addresses only in code that `reinterprets`.
    fn of_type(param: &Param, reinterprets: bool) -> Self {
        let holds = |shape: &Shape| match shape.holds() {
            Holds::Maybe if shape.is_integer() => reinterprets,
            holds => holds != Holds::Never,
        };
        // By depth, the types that the words there may have.
        let mut shapes = [vec![], vec![], vec![]];
        let mut add = |depth: usize, shape: &Shape| shapes[depth.min(2)].push(*shape);
        for (depth, shape) in param.of.0.iter().enumerate() {
            let parts = match shape.kind {
                Kind::Struct => param.parts(shape.lane),
                _ => vec![(*shape, Shape::UNKNOWN)],
            };
            for (part, target) in parts {
                add(depth, &part);
                if holds(&part) && shape.kind != Kind::Pointer && shape.kind != Kind::Arena {
                    add(depth + 1, &target);
                    add(depth + 2, &if holds(&target) { Shape::UNKNOWN } else { target });
                }
            }
            if !matches!(shape.kind, Kind::Pointer | Kind::Arena) {
                break;
            }
        }
        let is_pointer = param.of.shape().kind == Kind::Pointer;
        let [own, first, further] = shapes.map(|shapes| shapes.iter().any(holds));
        let is_arena = param.of.shape().kind == Kind::Arena;
        let is_wide =
            param.size() >= 8 || param.of.shape().kind == Kind::Unknown && param.size() == 0;
        let follows = [own && is_wide, first || is_arena, further];
        let by_element =
            !is_pointer || matches!(param.of.pointee().kind, Kind::Unknown | Kind::Void);
        let receives = [first && !param.of.pointee().constant, further];
        Self { follows, stores: follows, receives, by_element }
    }

    /// The same for a module's variable of this type, which kernels reach as if by a pointer.
    fn of_variable(element: &Param, reinterprets: bool) -> Self {
        let Self { follows: [first, further, _], .. } = Self::of_type(element, reinterprets);
        let follows = [true, first, further];
        Self { follows, stores: follows, receives: [first, further], by_element: false }
    }

    /// Leaves out what compiled code seems to do with numbers that are too narrow or not integers.
    pub fn within_type(mut self, param: &Param) -> Self {
        let typed = Self::of_type(param, true);
        let is_of_integers = param.of.pointee().is_integer();
        if !(typed.follows[1] || is_of_integers && self.follows[1]) {
            self = self.without_contents();
        }
        if !typed.follows[0] {
            self = Self::default();
        }
        Self { by_element: typed.by_element && !self.follows[1], ..self }
    }

    /// The same flow, for memory that holds no addresses.
    pub fn without_contents(self) -> Self {
        let (follows, stores) = ([self.follows[0], false, false], [self.stores[0], false, false]);
        Self { follows, stores, ..Self::default() }
    }

    /// Whether the kernel takes the words that the argument points to for addresses.
    pub fn has_addresses_inside(&self) -> bool {
        self.follows[1] | self.receives[0]
    }

    fn receives_any(&self) -> bool {
        self.receives.contains(&true)
    }

    /// Whether the argument's own words may be addresses.
    #[inline(always)]
    pub fn is_address(&self) -> bool {
        self.follows[0] | self.stores[0]
    }

    /// Whether the kernel does nothing here but read and write the memory that the argument points to.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        Self { follows: [false, self.follows[1], self.follows[2]], by_element: false, ..*self }
            == Self::default()
    }
}

/// A kernel's flows: one for each parameter, one for each of its module's variables, and one for the heap.
pub(crate) struct Flows {
    pub each: Vec<Flow>,
    /// Whether all are plain, as most kernels' are.
    pub are_plain: bool,
    /// Whether it may store an argument, or what that holds, in memory from `malloc`.
    pub reach_the_heap: bool,
    /// Whether it has volatile accesses, by which it may be waiting for the host to write pinned memory.
    pub may_poll: bool,
}

impl Flows {
    /// From what compiled code does with each parameter, and with all variables together.
    pub fn of_code(mut each: Vec<Flow>, shared: Flow, variables: &[&Param]) -> Self {
        let of_variable = |element: &&Param| match Flow::of_variable(element, true).follows[1] {
            true => shared,
            false => shared.without_contents(),
        };
        each.extend(variables.iter().map(of_variable));
        let reach_the_heap =
            shared.receives[1] && each.iter().any(|flow| flow.stores[0] || flow.stores[1]);
        each.push(if reach_the_heap { shared } else { Flow::default() });
        Self::new(each, reach_the_heap)
    }

    /// All that the types allow. Code with no casts can still copy an address that is an integer already.
    pub fn of_types(params: &[Param], variables: &[&Param], habits: Habits) -> Self {
        let [allowed, stored, widest] =
            [habits.makes_pointers, habits.hides_pointers, true].map(|reinterprets| {
                let of_params = params.iter().map(|param| Flow::of_type(param, reinterprets));
                let of_variables =
                    variables.iter().map(|element| Flow::of_variable(element, reinterprets));
                Vec::from_iter(of_params.chain(of_variables).chain([Flow::default()]))
            });
        let takes_pointers = stored.iter().any(Flow::receives_any);
        let each = (0..widest.len()).map(|index| {
            let mut flow = Flow { follows: allowed[index].follows, ..widest[index] };
            // A cast can read an address out of integers of any width.
            flow.follows[1] |= habits.makes_pointers
                && habits.hides_pointers
                && params.get(index).is_some_and(|param| param.of.pointee().is_integer());
            flow.stores[0] &= takes_pointers || !stored[index].follows[0];
            flow
        });
        Self { may_poll: habits.polls, ..Self::new(each.collect(), false) }
    }

    pub fn without_stores(self) -> Self {
        Self::new(
            self.each.into_iter().map(|flow| Flow { receives: [false; 2], ..flow }).collect(),
            false,
        )
    }

    fn new(mut each: Vec<Flow>, reach_the_heap: bool) -> Self {
        if !each.iter().any(Flow::receives_any) {
            each.iter_mut().for_each(|flow| flow.stores = [false; 3]);
        }
        Self { are_plain: each.iter().all(Flow::is_plain), each, reach_the_heap, may_poll: false }
    }
}
