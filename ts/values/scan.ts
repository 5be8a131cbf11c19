// Walks a peer's MessagePack before it is decoded. The decoder would allocate whatever a length claims, at any depth.
import { expect } from '../channels/wire'
import { MAX_DEPTH, MAX_ITEMS } from './wire'

/** Never on the wire. It stands for a string that starts with a byte order mark, which the decoder would drop. */
export const MARKED_STRING = 127

const [EXT_8, STR_8, STR_32, ARRAY_16, MAP_16] = [0xc7, 0xd9, 0xdb, 0xdc, 0xde]
/** For the markers from 0xc0: the size of the length that follows, and of what follows that beside the length's own. */
const LENGTH_BYTES = [0, 0, 0, 0, 1, 2, 4, 1, 2, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 4, 2, 4, 2, 4]
const FIXED_BYTES = [0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17, 0, 0, 0, 0, 0, 0, 0]

/** Checks the limits on depth and items, and relabels marked strings in place. */
export function scan(packed: Buffer): void {
  /** For each open container, how many items are still to come. */
  const open = [1]
  let [at, items] = [0, 1]
  while (open.length > 0) {
    expect(at < packed.length, 'it is cut short')
    const marker = packed[at]
    let children: number | undefined
    if (marker < 0xc0 || marker >= 0xe0) {
      if (marker >= 0x80 && marker < 0xa0) children = (marker & 15) * (marker < 0x90 ? 2 : 1)
      at += marker >= 0xa0 && marker < 0xc0 ? 1 + (marker & 31) : 1
    } else {
      const start = at + 1 + LENGTH_BYTES[marker - 0xc0]
      expect(start <= packed.length, 'it is cut short')
      const length = start > at + 1 ? packed.readUIntBE(at + 1, start - at - 1) : 0
      if (marker >= ARRAY_16) children = marker >= MAP_16 ? 2 * length : length
      if (marker >= STR_8 && marker <= STR_32) relabelIfMarked(packed, at, start, length)
      at = marker >= ARRAY_16 ? start : start + FIXED_BYTES[marker - 0xc0] + length
    }
    open[open.length - 1]--
    if (children !== undefined) {
      items += children
      expect(items <= MAX_ITEMS, `it has more than ${MAX_ITEMS} items`)
      expect(open.length <= MAX_DEPTH, `it is nested deeper than ${MAX_DEPTH} levels`)
      open.push(children)
    }
    while (open.at(-1) === 0) open.pop()
  }
}

/** An extension has a type before its data, which takes the place of the mark's first byte. */
function relabelIfMarked(packed: Buffer, at: number, start: number, length: number): void {
  if (length < 3 || packed[start] !== 0xef || packed[start + 1] !== 0xbb || packed[start + 2] !== 0xbf) return
  packed[at] += EXT_8 - STR_8
  packed.writeUIntBE(length - 1, at + 1, start - at - 1)
  packed[start] = MARKED_STRING
}
