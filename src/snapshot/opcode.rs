//! Pickle's opcodes, under the names that Python's `pickletools` gives them.

// Those that PyTorch's web viewer knows. The writer uses no others.
pub const PROTO: u8 = 0x80;
pub const FRAME: u8 = 0x95;
pub const STOP: u8 = 0x2E;
pub const MARK: u8 = 0x28;
pub const MEMOIZE: u8 = 0x94;
pub const BINPUT: u8 = 0x71;
pub const LONG_BINPUT: u8 = 0x72;
pub const BINGET: u8 = 0x68;
pub const LONG_BINGET: u8 = 0x6A;
pub const NONE: u8 = 0x4E;
pub const NEWTRUE: u8 = 0x88;
pub const NEWFALSE: u8 = 0x89;
pub const BININT1: u8 = 0x4B;
pub const BININT2: u8 = 0x4D;
pub const BININT: u8 = 0x4A;
pub const LONG1: u8 = 0x8A;
pub const BINFLOAT: u8 = 0x47;
pub const SHORT_BINUNICODE: u8 = 0x8C;
pub const BINUNICODE: u8 = 0x58;
pub const EMPTY_LIST: u8 = 0x5D;
pub const APPEND: u8 = 0x61;
pub const APPENDS: u8 = 0x65;
pub const LIST: u8 = 0x6C;
pub const EMPTY_DICT: u8 = 0x7D;
pub const SETITEM: u8 = 0x73;
pub const SETITEMS: u8 = 0x75;
pub const DICT: u8 = 0x64;
pub const EMPTY_TUPLE: u8 = 0x29;
pub const TUPLE1: u8 = 0x85;
pub const TUPLE2: u8 = 0x86;
pub const TUPLE3: u8 = 0x87;
pub const TUPLE: u8 = 0x74;

// Other plain data, which a user may have added to a snapshot.
pub const POP: u8 = 0x30;
pub const POP_MARK: u8 = 0x31;
pub const LONG4: u8 = 0x8B;
pub const BINUNICODE8: u8 = 0x8D;
pub const SHORT_BINBYTES: u8 = 0x43;
pub const BINBYTES: u8 = 0x42;
pub const BINBYTES8: u8 = 0x8E;
pub const EMPTY_SET: u8 = 0x8F;
pub const ADDITEMS: u8 = 0x90;
pub const FROZENSET: u8 = 0x91;

// Those that name or call Python code.
pub const GLOBAL: u8 = 0x63;
pub const STACK_GLOBAL: u8 = 0x93;
pub const INST: u8 = 0x69;
pub const OBJ: u8 = 0x6F;
pub const REDUCE: u8 = 0x52;
pub const BUILD: u8 = 0x62;
pub const NEWOBJ: u8 = 0x81;
pub const NEWOBJ_EX: u8 = 0x92;
