//! Writes the Rust for the classes and enums that kernels use.

use super::comments::Comments;
use super::facts::{Class, Enum, Ty};
use super::generics::generic_struct;
use super::layout::{Layout, Repr, Slot};
use super::names::Scope;
use super::rust_types::RustTypes;
use std::fmt::Write;

const ZERO: &str = "    /// Every byte is zero, whatever the source's initialisers say.
    pub const ZERO: Self = unsafe { ::core::mem::zeroed() };\n";

pub(super) fn write(types: &RustTypes<'_>, comments: &Comments<'_>) -> String {
    let (facts, mut out) = (types.facts, String::new());
    for (written, name) in &types.names {
        out += &match (facts.classes.get(written), facts.enums.get(written)) {
            (Some(class), _) => of_class(types, comments, written, class),
            (_, Some(known)) => of_enum(types, comments, name, known),
            _ if types.generic.contains_key(&**written) => of_template(types, comments, written),
            _ if facts.classes.keys().any(|class| facts.arguments(class).0 == written) => continue,
            _ => format!("\n/// Chooses a template's instance.\npub enum {name} {{}}\n"),
        };
    }
    // A short name for each 16-bit float that is used, so that a crate without any needs no feature.
    for half in ["f16", "bf16"].into_iter().filter(|half| facts.uses_number(half)) {
        _ = writeln!(out, "\ntype {half} = ds::__half!({half});");
    }
    out
}

fn of_template(types: &RustTypes<'_>, comments: &Comments<'_>, template: &str) -> String {
    let (parameters, field_types) =
        generic_struct(types, template).expect("it was found to be one");
    let (name, class) = (&types.names[template], &types.facts.classes[types.generic[template][0]]);
    let names: Vec<_> = class.fields.iter().map(|field| &field.written.name).collect();
    let mut fields = String::new();
    for ((field, name), of) in
        class.fields.iter().zip(Scope::default().claim_all(&names)).zip(field_types)
    {
        let doc = comments.doc(&field.written, Some(&class.described.own), "        ");
        _ = writeln!(fields, "{doc}        pub {name}: {of},");
    }
    let (list, bounded) = (parameters.join(", "), parameters.join(": ds::Element, "));
    declaration(comments, class, "", &format!("{name}<{list}>"), &fields)
        + &format!("\nimpl<{bounded}: ds::Element> {name}<{list}> {{\n{ZERO}}}\n")
}

fn declaration(
    comments: &Comments<'_>,
    class: &Class,
    repr: &str,
    name: &str,
    fields: &str,
) -> String {
    let doc = comments.doc(&class.described.own, None, "    ");
    format!(
        "\nds::element! {{\n{doc}    #[derive(Debug, PartialEq)]\n{repr}    pub struct {name} {{\n{fields}    }}\n}}\n"
    )
}

fn of_class(
    types: &RustTypes<'_>,
    comments: &Comments<'_>,
    written: &str,
    class: &Class,
) -> String {
    let (name, layout) = (&types.names[written], &types.layouts[written]);
    let wanted = layout.slots.iter().map(|slot| match slot {
        Slot::Field(field) => field.written.name.clone(),
        Slot::Raw(bytes, _) => format!("raw {}", bytes.start),
    });
    let names = Scope::default().claim_all(&wanted.collect::<Vec<_>>());
    let (mut fields, mut checks) = (String::new(), String::new());
    for (slot, field_name) in layout.slots.iter().zip(names) {
        let (doc, of, offset) = match slot {
            Slot::Field(field) => {
                let doc = comments.doc(&field.written, Some(&class.described.own), "        ");
                // A packed struct may hold an aligned one only inside an array.
                let wraps = layout.repr == Repr::Packed && has_raised_alignment(types, &field.of);
                let of = types.element(&field.of);
                (doc, if wraps { format!("[{of}; 1]") } else { of }, field.offset)
            }
            Slot::Raw(bytes, word) => {
                let doc = "        /// Padding, or bytes that no plain field covers.\n".into();
                (doc, format!("[u{}; {}]", 8 * word, bytes.len() / word), bytes.start)
            }
        };
        _ = writeln!(fields, "{doc}        pub {field_name}: {of},");
        _ = writeln!(
            checks,
            "    ::core::assert!(::core::mem::offset_of!({name}, {field_name}) == {offset});"
        );
    }
    let repr = match layout.repr {
        Repr::Plain => String::new(),
        Repr::Aligned => format!("    #[repr(align({}))]\n", layout.align),
        Repr::Packed => format!("    #[repr(packed({}))]\n", layout.align),
    };
    let (template, arguments) = types.facts.arguments(written);
    let mut out = if types.generic.contains_key(template) {
        let arguments: Vec<_> = arguments.iter().map(|argument| types.argument(argument)).collect();
        format!("\npub type {name} = {}<{}>;\n", types.names[template], arguments.join(", "))
    } else {
        declaration(comments, class, &repr, name, &fields)
            + &format!("\nimpl {name} {{\n{ZERO}{}}}\n", accessors(types, comments, class, layout))
    };
    let size = class.shape.size;
    _ = writeln!(
        out,
        "\nconst _: () = {{\n    ::core::assert!(::core::mem::size_of::<{name}>() == {size});\n{checks}}};"
    );
    out
}

fn has_raised_alignment(types: &RustTypes<'_>, of: &Ty) -> bool {
    let Ty::Named(name) = of else { return false };
    types.layouts.get(&**name).is_some_and(|layout| {
        let holds_one = |slot: &Slot<'_>| matches!(slot, Slot::Field(field) if has_raised_alignment(types, &field.of));
        layout.repr == Repr::Aligned || layout.repr == Repr::Plain && layout.slots.iter().any(holds_one)
    })
}

/// A method to read, and one to write, each member that shares its bytes.
fn accessors(
    types: &RustTypes<'_>,
    comments: &Comments<'_>,
    class: &Class,
    layout: &Layout<'_>,
) -> String {
    let (mut scope, mut out) = (Scope::without("ZERO clone into try_into"), String::new());
    let names: Vec<_> = layout.overlapping.iter().map(|member| &member.written.name).collect();
    for (member, name) in layout.overlapping.iter().zip(scope.claim_all(&names)) {
        let doc = comments.doc(&member.written, Some(&class.described.own), "    ");
        let setter = scope.claim(&format!("set_{}", member.written.name));
        let (of, offset) = (types.element(&member.of), member.offset);
        _ = write!(
            out,
            "\n{doc}    pub fn {name}(&self) -> {of} {{\n        unsafe {{ ds::__private::member(self, {offset}) }}\n    }}\n\
             \n{doc}    pub fn {setter}(&mut self, value: {of}) {{\n        \
             unsafe {{ ds::__private::set_member(self, {offset}, value) }}\n    }}\n"
        );
    }
    out
}

/// A kernel can leave any number in an enum, so it becomes a struct with constants.
fn of_enum(types: &RustTypes<'_>, comments: &Comments<'_>, name: &str, known: &Enum) -> String {
    let (number, doc) = (types.element(&known.number), comments.doc(&known.written, None, ""));
    let names: Vec<_> = known.values.iter().map(|(written, _)| &written.name).collect();
    let mut constants = String::new();
    for ((written, bits), constant) in known.values.iter().zip(Scope::default().claim_all(&names)) {
        let doc = comments.doc(written, Some(&known.written), "    ");
        let value =
            if number.starts_with('i') { (*bits as i64).to_string() } else { bits.to_string() };
        _ = writeln!(constants, "{doc}    pub const {constant}: Self = Self {{ value: {value} }};");
    }
    format!(
        "\n{doc}#[repr(transparent)]\n#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]\n\
         pub struct {name} {{\n    pub value: {number},\n}}\n\nimpl {name} {{\n{constants}}}\n\n\
         unsafe impl ds::Element for {name} {{\n    const TYPE: ds::__private::Type = <{number} as ds::Element>::TYPE;\n}}\n"
    )
}
