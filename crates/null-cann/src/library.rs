//! Writes a shared library whose every function jumps into the driver.
//!
//! Which names must exist is known only where the job is installed, and that machine may have no compiler.
//! Each function puts the address of its own name in a scratch register, `r11` or `x9`, and jumps through a
//! slot that the loader fills. It leaves the arguments alone, so it needs no signature.

use std::collections::{BTreeMap, BTreeSet};

use object::write::elf::{FileHeader, ProgramHeader, Rel, SectionHeader, Sym, Writer};
use object::{Endianness, elf};

/// The largest page of either processor's kernels.
const PAGE: usize = 1 << 16;
const SLOT_BYTES: usize = 8;
/// The room for a function's instructions, which its name follows.
const CODE_BYTES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub enum Machine {
    X86_64,
    Aarch64,
}

pub struct Library<'a> {
    pub machine: Machine,
    pub soname: &'a str,
    pub needed: &'a [&'a [u8]],
    /// Each exported name, and the driver's function that serves it.
    pub functions: &'a BTreeMap<String, String>,
}

impl Machine {
    /// The instructions of a function at `address` that jumps through `slot`, which lies after it.
    fn jump(self, address: usize, slot: usize) -> Vec<u8> {
        match self {
            Self::X86_64 => {
                // Displacements count from the end of their instruction, at bytes 7 and 13.
                let to_name = (CODE_BYTES - 7) as u32;
                let to_slot = (slot - address - 13) as u32;
                let lea_r11 = [0x4c, 0x8d, 0x1d];
                let jmp = [0xff, 0x25];
                [&lea_r11[..], &to_name.to_le_bytes(), &jmp, &to_slot.to_le_bytes(), &[0xcc; 3]].concat()
            }
            Self::Aarch64 => {
                let immediate = |value: usize| ((value & 3) << 29 | (value >> 2) << 5) as u32;
                let adr_x9 = 0x1000_0009 | immediate(CODE_BYTES);
                let adrp_x16 = 0x9000_0010 | immediate((slot >> 12) - (address >> 12));
                let ldr_x17 = 0xf940_0211 | (((slot & 0xfff) / SLOT_BYTES) << 10) as u32;
                let br_x17 = 0xd61f_0220;
                [adr_x9, adrp_x16, ldr_x17, br_x17].into_iter().flat_map(u32::to_le_bytes).collect()
            }
        }
    }

    fn header(self) -> FileHeader {
        let e_machine = match self {
            Self::X86_64 => elf::EM_X86_64,
            Self::Aarch64 => elf::EM_AARCH64,
        };
        FileHeader { os_abi: 0, abi_version: 0, e_type: elf::ET_DYN, e_machine, e_entry: 0, e_flags: 0 }
    }

    fn slot_relocation(self) -> u32 {
        match self {
            Self::X86_64 => elf::R_X86_64_GLOB_DAT,
            Self::Aarch64 => elf::R_AARCH64_GLOB_DAT,
        }
    }
}

fn function_bytes(name: &str) -> usize {
    CODE_BYTES + (name.len() + 1).next_multiple_of(CODE_BYTES)
}

fn segment(p_type: u32, p_flags: u32, start: usize, end: usize) -> ProgramHeader {
    let (p_offset, size) = (start as u64, (end - start) as u64);
    let p_align = if p_type == elf::PT_LOAD { PAGE } else { SLOT_BYTES } as u64;
    let (p_vaddr, p_paddr) = (p_offset, p_offset);
    ProgramHeader { p_type, p_flags, p_offset, p_vaddr, p_paddr, p_filesz: size, p_memsz: size, p_align }
}

impl Library<'_> {
    /// The file. Every address in it equals its offset.
    pub fn to_bytes(&self) -> object::write::Result<Vec<u8>> {
        let targets = Vec::from_iter(self.functions.values().collect::<BTreeSet<_>>());
        // Symbol 0 is reserved. Symbol n + 1 fills slot n, and the exports follow.
        let names: Vec<&String> = targets.iter().copied().chain(self.functions.keys()).collect();
        let symbol_count = names.len() as u32 + 1;

        let mut bytes = Vec::new();
        let mut writer = Writer::new(Endianness::Little, true, &mut bytes);
        let name_ids: Vec<_> = names.iter().map(|name| writer.add_dynamic_string(name.as_bytes())).collect();
        let mut strings = vec![(elf::DT_SONAME, writer.add_dynamic_string(self.soname.as_bytes()))];
        strings.extend(self.needed.iter().map(|name| (elf::DT_NEEDED, writer.add_dynamic_string(name))));
        writer.reserve_null_dynamic_symbol_index();
        for _ in &names {
            writer.reserve_dynamic_symbol_index();
        }

        // The loader ignores sections. They are for the linker that builds a job's extensions.
        writer.reserve_dynsym_section_index();
        writer.reserve_dynstr_section_index();
        let text_name = writer.add_section_name(b".text");
        let text_section = writer.reserve_section_index();
        writer.reserve_dynamic_section_index();
        writer.reserve_shstrtab_section_index();

        writer.reserve_file_header();
        writer.reserve_program_headers(4);
        let hash = writer.reserve_hash(symbol_count, symbol_count);
        let symbols = writer.reserve_dynsym();
        let symbol_names = writer.reserve_dynstr();
        let relocations = writer.reserve_relocations(targets.len(), true);
        let text_bytes = self.functions.keys().map(|name| function_bytes(name)).sum();
        let text = writer.reserve(text_bytes, CODE_BYTES);
        let slots = writer.reserve(targets.len() * SLOT_BYTES, PAGE);
        let numbers = [
            (elf::DT_HASH, hash),
            (elf::DT_SYMTAB, symbols),
            (elf::DT_SYMENT, size_of::<elf::Sym64<Endianness>>()),
            (elf::DT_STRTAB, symbol_names),
            (elf::DT_STRSZ, writer.dynstr_len()),
            (elf::DT_RELA, relocations),
            (elf::DT_RELASZ, targets.len() * size_of::<elf::Rela64<Endianness>>()),
            (elf::DT_RELAENT, size_of::<elf::Rela64<Endianness>>()),
            // The driver keeps pointers to the names.
            (elf::DT_FLAGS_1, elf::DF_1_NODELETE as usize),
            (elf::DT_NULL, 0),
        ];
        let dynamic = writer.reserve_dynamic(strings.len() + numbers.len());
        let end = writer.reserved_len();
        writer.reserve_shstrtab();
        writer.reserve_section_headers();

        writer.write_file_header(&self.machine.header())?;
        writer.write_align_program_headers();
        writer.write_program_header(&segment(elf::PT_LOAD, elf::PF_R | elf::PF_X, 0, text + text_bytes));
        writer.write_program_header(&segment(elf::PT_LOAD, elf::PF_R | elf::PF_W, slots, end));
        writer.write_program_header(&segment(elf::PT_DYNAMIC, elf::PF_R | elf::PF_W, dynamic, end));
        // Without this segment, the loader would try to make the stack executable.
        writer.write_program_header(&segment(elf::PT_GNU_STACK, elf::PF_R | elf::PF_W, 0, 0));
        writer.write_hash(symbol_count, symbol_count, |index| {
            index.checked_sub(1).map(|index| elf::hash(names[index as usize].as_bytes()))
        });

        writer.write_null_dynamic_symbol();
        let mut code = Vec::with_capacity(text_bytes);
        for (index, (name, id)) in names.iter().zip(name_ids).enumerate() {
            let st_info = elf::STB_GLOBAL << 4 | elf::STT_FUNC;
            let mut symbol = Sym {
                name: Some(id),
                section: None,
                st_info,
                st_other: 0,
                st_shndx: 0,
                st_value: 0,
                st_size: 0,
            };
            if index >= targets.len() {
                let address = text + code.len();
                let slot = targets.partition_point(|target| *target < &self.functions[*name]);
                code.extend(self.machine.jump(address, slots + slot * SLOT_BYTES));
                code.extend(name.as_bytes());
                code.resize(address - text + function_bytes(name), 0);
                symbol.section = Some(text_section);
                symbol.st_value = address as u64;
                symbol.st_size = CODE_BYTES as u64;
            }
            writer.write_dynamic_symbol(&symbol);
        }
        writer.write_dynstr();
        writer.write_align_relocation();
        for slot in 0..targets.len() {
            let r_offset = (slots + slot * SLOT_BYTES) as u64;
            let r_type = self.machine.slot_relocation();
            writer.write_relocation(true, &Rel { r_offset, r_sym: slot as u32 + 1, r_type, r_addend: 0 });
        }
        writer.pad_until(text);
        writer.write(&code);
        writer.pad_until(dynamic);
        for (tag, id) in strings {
            writer.write_dynamic_string(tag, id)?;
        }
        for (tag, number) in numbers {
            writer.write_dynamic(tag, number as u64)?;
        }

        writer.write_shstrtab();
        writer.write_null_section_header();
        writer.write_dynsym_section_header(symbols as u64, 1);
        writer.write_dynstr_section_header(symbol_names as u64);
        writer.write_section_header(&SectionHeader {
            name: Some(text_name),
            sh_type: elf::SHT_PROGBITS,
            sh_flags: (elf::SHF_ALLOC | elf::SHF_EXECINSTR).into(),
            sh_addr: text as u64,
            sh_offset: text as u64,
            sh_size: text_bytes as u64,
            sh_link: 0,
            sh_info: 0,
            sh_addralign: CODE_BYTES as u64,
            sh_entsize: 0,
        });
        writer.write_dynamic_section_header(dynamic as u64);
        writer.write_shstrtab_section_header();
        Ok(bytes)
    }
}
