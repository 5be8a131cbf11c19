import { OUTGOING } from '../common/buffers'
import { sizeOf } from '../common/checks'

const NONE: readonly never[] = []

/**
 * The bytes of a frame, which several connections may share. A part is its own, or borrowed until the current call
 * returns, or lent until the last holder has released the body. Whoever makes a body is its first holder.
 */
export class Body {
  readonly parts: Uint8Array[]
  readonly length: number
  readonly lent: readonly Uint8Array[]
  /** Indexes into `parts`. */
  #borrowed: readonly number[]
  readonly #onRelease: (() => void) | undefined
  #holders = 1

  constructor(
    parts: Uint8Array[],
    borrowed: readonly number[] = NONE,
    lent: readonly Uint8Array[] = NONE,
    onRelease?: () => void,
  ) {
    this.parts = parts
    this.length = parts.length === 1 ? parts[0].length : sizeOf(parts)
    this.lent = lent
    this.#borrowed = borrowed
    this.#onRelease = onRelease
  }

  static borrowing(parts: Uint8Array[]): Body {
    return new Body(parts, parts.length === 1 ? FIRST : [...parts.keys()])
  }

  /** Copies the borrowed parts, so that it can outlast the current call. */
  copyBorrowed(): void {
    for (const index of this.#borrowed) this.parts[index] = OUTGOING.copy(this.parts[index])
    this.#borrowed = NONE
  }

  hold(): void {
    this.copyBorrowed()
    this.#holders++
  }

  release(): void {
    this.#holders--
    if (this.#holders === 0) this.#onRelease?.()
  }
}

const FIRST = [0]

export const NO_BODY = new Body([new Uint8Array(0)])

/** Cuts a body into consecutive pieces, without copying. */
export class BodyCursor {
  left: number
  readonly #parts: readonly Uint8Array[]
  #index = 0
  #offset = 0

  constructor(body: Body) {
    this.#parts = body.parts
    this.left = body.length
  }

  /** Undefined if the bytes run out, because a lent view has been detached or shrunk. */
  take(most: number): Uint8Array[] | undefined {
    const pieces = []
    let wanted = Math.min(most, this.left)
    this.left -= wanted
    while (wanted > 0) {
      const part = this.#parts[this.#index]
      if (part === undefined) return undefined
      const length = Math.min(wanted, part.length - this.#offset)
      if (length > 0) {
        pieces.push(part.subarray(this.#offset, this.#offset + length))
        this.#offset += length
        wanted -= length
      } else {
        this.#index++
        this.#offset = 0
      }
    }
    return pieces
  }
}
