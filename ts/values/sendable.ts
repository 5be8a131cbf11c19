// What the compiler can tell of whether something is a value.

// biome-ignore lint/suspicious/noConfusingVoidType: a method that returns nothing has this type
type Leaf = void | null | boolean | number | bigint | string | Date | ArrayBuffer | ArrayBufferView

/**
 * `T` with `never` for each part that cannot be sent, so `T` is assignable to it only if there is no such part. An object with methods
 * is refused for those. An instance of a class that has only fields looks like a plain object, and is refused when it is sent.
 */
export type Sendable<T> = unknown extends T
  ? unknown
  : T extends Leaf
    ? T
    : T extends symbol | ((...given: never[]) => unknown) | (abstract new (...given: never[]) => unknown)
      ? never
      : T extends readonly (infer Item)[]
        ? readonly Sendable<Item>[]
        : T extends ReadonlyMap<infer Key, infer Item>
          ? ReadonlyMap<Sendable<Key>, Sendable<Item>>
          : T extends ReadonlySet<infer Item>
            ? ReadonlySet<Sendable<Item>>
            : IsError<T> extends true
              ? never
              : { [Key in keyof T as Exclude<Key, symbol>]: Sendable<T[Key]> }

/** Any `{ name, message }` extends Error, and any dictionary has all of its keys. */
type IsError<T> = string extends keyof T ? false : keyof Error extends keyof T ? true : false
