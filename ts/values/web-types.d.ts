// The MessagePack library's types name this one of the DOM's.
type BufferSource = ArrayBufferView | ArrayBuffer
