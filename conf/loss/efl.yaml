name: efl
