import { OUTGOING } from '../common/buffers'
import { sizeOf } from '../common/checks'
import { LARGE_FRAME_BYTES } from './wire'

const NONE: readonly never[] = []
const NO_PARTS: Uint8Array[] = []

interface StagedMessage {
  copyTo(target: Uint8Array): void
  free(): void
}

/** Copies a large body into reused memory that connections send from. */
export interface Stager {
  stage(parts: readonly Uint8Array[]): StagedMessage
}

/**
 * The bytes of a frame, which several connections may share. A part is its own, or borrowed until the current call
 * returns, or lent until the last holder has released the body. Whoever makes a body is its first holder.
 */
export class Body {
  /** Empty while it is staged, and once it has been released. */
  parts: Uint8Array[]
  readonly length: number
  readonly lent: readonly Uint8Array[]
  /** Where it is staged, or is to be if it has to be copied. */
  stager: Stager | undefined
  #staged: StagedMessage | undefined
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

  static borrowing(parts: Uint8Array[], stager?: Stager): Body {
    const body = new Body(parts, parts.length === 1 ? FIRST : [...parts.keys()])
    body.stager = stager
    return body
  }

  get isLarge(): boolean {
    return this.length >= LARGE_FRAME_BYTES
  }

  /** False if a view has been detached or resized since the body was made. */
  get isIntact(): boolean {
    return this.#staged !== undefined || sizeOf(this.parts) === this.length
  }

  /** Its bytes in this stager's memory. A peer must never be given a piece of another peer's memory. */
  stageIn(stager: Stager): StagedMessage {
    if (this.stager !== stager) this.unstage()
    this.#staged ??= stager.stage(this.parts)
    this.stager = stager
    this.parts = NO_PARTS
    this.#borrowed = NONE
    return this.#staged
  }

  /** Makes `parts` hold its bytes again. */
  unstage(): void {
    if (!this.#staged) return
    this.parts = [Buffer.allocUnsafeSlow(this.length)]
    this.#staged.copyTo(this.parts[0])
    this.#staged.free()
    this.#staged = undefined
  }

  /** Copies the borrowed parts, so that it can outlast the current call. */
  copyBorrowed(): void {
    if (this.#borrowed.length === 0) return
    if (this.stager && this.isLarge && this.lent.length === 0) this.stageIn(this.stager)
    for (const index of this.#borrowed) this.parts[index] = OUTGOING.copy(this.parts[index])
    this.#borrowed = NONE
  }

  hold(): void {
    this.copyBorrowed()
    this.#holders++
  }

  release(): void {
    this.#holders--
    if (this.#holders > 0) return
    this.parts = NO_PARTS
    this.#borrowed = NONE
    this.#staged?.free()
    this.#onRelease?.()
  }
}

const FIRST = [0]

export const NO_BODY = new Body([new Uint8Array(0)])
