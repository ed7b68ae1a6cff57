//! Puts the layer under a library that was opened with `RTLD_DEEPBIND`, as Julia and PHP open theirs.
//!
//! Such a library binds to the C library's `dlsym` and to the driver, past anything that is preloaded. Its free of a
//! buffer in one of our blocks would fail, or take the whole block. So when the program looks a symbol up in it, its
//! references to the layer's names are pointed where any other library's lead.

use super::real::system_dlsym;
use object::elf;
use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::{CStr, c_char, c_void};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How many times the program has opened a library in that way.
pub(super) static DEEP_OPENS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The libraries that are done, and `DEEP_OPENS` then. A lock could deadlock with the loader's.
    static DONE: RefCell<(usize, HashSet<usize>)> = RefCell::default();
}

/// The start of glibc's `link_map`.
#[repr(C)]
struct Library {
    base: usize,
    name: *const c_char,
    dynamic: *const [usize; 2],
}

/// Rebinds the names that `is_ours` in an open library, and in those that it needs.
pub(super) unsafe fn rebind(handle: *mut c_void, is_ours: &dyn Fn(&CStr) -> bool) {
    let (mut library, opens) = (std::ptr::null::<Library>(), DEEP_OPENS.load(Relaxed));
    let is_new = |done: &RefCell<(usize, HashSet<usize>)>| {
        let (then, done) = &mut *done.borrow_mut();
        if std::mem::replace(then, opens) != opens {
            done.clear();
        }
        done.insert(handle.addr())
    };
    // SAFETY: the handle is open, so the loader has finished the tables that are read here.
    unsafe {
        if DONE.try_with(is_new) != Ok(true)
            || libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut library).cast()) != 0
        {
            return;
        }
        let Library { base, dynamic, .. } = *library;
        let entries = (0..).map(|index| *dynamic.add(index)).take_while(|&[tag, _]| tag != 0);
        let values = |wanted: u32| {
            entries.clone().filter(move |&[tag, _]| tag == wanted as usize).map(|[_, value]| value)
        };
        // The loader adds the base to most libraries' entries in place.
        let table = |tag| values(tag).next().map(|at| if at < base { base + at } else { at });
        let (Some(strings), Some(symbols)) = (table(elf::DT_STRTAB), table(elf::DT_SYMTAB)) else {
            return;
        };
        for (list, size) in [(elf::DT_RELA, elf::DT_RELASZ), (elf::DT_JMPREL, elf::DT_PLTRELSZ)] {
            let (Some(list), Some(size)) = (table(list), values(size).next()) else { continue };
            for &[offset, info, addend] in
                std::slice::from_raw_parts(list as *const [usize; 3], size / 24)
            {
                let symbol = &*(symbols as *const libc::Elf64_Sym).add(info >> 32);
                let name = || CStr::from_ptr((strings + symbol.st_name as usize) as _);
                if info >> 32 != 0
                    && addend == 0
                    && symbol.st_shndx == elf::SHN_UNDEF
                    && is_ours(name())
                {
                    store(
                        base + offset,
                        system_dlsym()(libc::RTLD_DEFAULT, name().as_ptr()).addr(),
                    );
                }
            }
        }
        for name in values(elf::DT_NEEDED) {
            let needed = libc::dlopen((strings + name) as _, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if !needed.is_null() {
                rebind(needed, is_ours);
                libc::dlclose(needed);
            }
        }
    }
}

/// The loader may have made the slot read-only, which this way of writing leaves so.
fn store(slot: usize, address: usize) {
    let memory = std::fs::File::options().write(true).open("/proc/self/mem");
    _ = memory.and_then(|memory| memory.write_all_at(&address.to_ne_bytes(), slot as u64));
}
