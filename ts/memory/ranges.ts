// Checks the lists of a batched transfer, and packs them for the addon, which checks them against the two memories.
import { integer, refuseDetached, wrongType } from '../common/checks'
import { rangeError } from '../common/errors'
import type { Ranges } from '../common/types'

const MOST_RANGES = 2 ** 20
/** A packed range has its remote offset, its local offset and its length. */
const FIELDS = 3

function listOf(name: string, value: unknown, expected = 'an array or a TypedArray of numbers'): ArrayLike<unknown> {
  if (ArrayBuffer.isView(value)) refuseDetached(name, value)
  if (typeof value === 'object' && value !== null && 'length' in value) return value as ArrayLike<unknown>
  throw wrongType(name, expected, value)
}

function packList(name: string, list: ArrayLike<unknown>, packed: Float64Array, field: number): void {
  const count = packed.length / FIELDS
  if (list.length !== count)
    throw rangeError(`${name} must have the length of remoteOffsets, which is ${count}, not ${list.length}`)
  for (let index = 0; index < count; index++) {
    const value = list[index]
    // Only a bad entry pays for its name.
    const isGood = Number.isSafeInteger(value) && (value as number) >= 0
    packed[FIELDS * index + field] = isGood ? (value as number) : integer(`${name}[${index}]`, value)
  }
}

export function packRanges({ remoteOffsets, localOffsets, byteLengths }: Ranges): Uint8Array {
  const remote = listOf('remoteOffsets', remoteOffsets)
  const packed = new Float64Array(FIELDS * integer('the length of remoteOffsets', remote.length, MOST_RANGES))
  if (typeof byteLengths === 'number') packed.fill(integer('byteLengths', byteLengths))
  else packList('byteLengths', listOf('byteLengths', byteLengths, 'a number, or a list of numbers'), packed, 2)
  packList('remoteOffsets', remote, packed, 0)
  packList('localOffsets', listOf('localOffsets', localOffsets), packed, 1)
  return new Uint8Array(packed.buffer)
}
